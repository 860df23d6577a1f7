"""The blocks that are read, which unlike time can be counted exactly."""

import pytest

import gradstore
from tests.helpers import trajectory

CALLS = {
    "verify": lambda store: store.verify(deep=True),
    "expire": lambda store: store.expire("run", keep_every=3),
    "gc": lambda store: store.gc(),
}


@pytest.mark.parametrize("name", CALLS)
def test_ten_times_the_history_takes_about_ten_times_the_reads(tmp_path, rng, reads, name):
    counts = []
    for length in (20, 200):
        with gradstore.open(tmp_path / str(length)) as store:
            for step, weights in enumerate(trajectory(rng, length, (48, 64))):
                store.put(weights, ref="run")
                if step % 5 == 0:
                    store.put(step, "run")
            reads.clear()
            CALLS[name](store)
            counts.append(len(reads))
    assert 5 < counts[1] / counts[0] < 12
