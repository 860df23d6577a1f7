import numpy as np
import pytest

from gradstore.blocks.lmdb.batch import Batch
from gradstore.history import lists
from tests.helpers import assert_same, cold, snapshot


@pytest.mark.slow
def test_100_000_tensors_are_paged_and_one_is_read_from_one_page(store, rng, reads):
    value = {f"layer.{n}": row for n, row in enumerate(rng.normal(size=(100_000, 2)).astype(np.float32))}
    cid = store.put(value)
    assert max(map(len, snapshot(store).values())) <= 2**20
    reads.clear()
    assert_same(cold(store).get(cid), value)
    everything = len(reads)
    reads.clear()
    assert_same(store.get(cid, names="layer.77777"), {"layer.77777": value["layer.77777"]})
    assert len(reads) < everything / 2


def test_an_index_that_outgrows_a_page_is_paged_too(store, monkeypatch):
    monkeypatch.setattr(lists, "PAGE_BYTES", 300)
    items = [b"x" * (n % 400) for n in range(2000)]
    with Batch(store._database) as batch:
        field = lists.write_list(batch, items)
        batch.commit(lambda records: None)
    assert "pages" in field["pages"]["pages"]
    stored = lists.StoredList(store._database, field)
    assert [stored[n] for n in range(len(stored))] == stored.items() == items
