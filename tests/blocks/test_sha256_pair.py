import hashlib

import pytest

from gradstore import CorruptError
from gradstore.blocks import sha256_pair
from tests.helpers import assert_same, block_key, cold, first_block, flip, gradient


@pytest.mark.skipif(not sha256_pair.AVAILABLE, reason="this processor has no SHA instructions")
def test_both_digests_are_hashlibs_at_every_length(rng):
    data = memoryview(rng.bytes(2**20 + 1))
    for lengths in [
        *((a, b) for a in range(140) for b in range(0, 140, 3)),
        (2**20, 2**20),
        (5, 2**20),
        (999_999, 70_000),
    ]:
        first, second = data[: lengths[0]], data[1 : 1 + lengths[1]]
        assert sha256_pair.sha256_pair(first, second) == (
            hashlib.sha256(first).digest(),
            hashlib.sha256(second).digest(),
        )


@pytest.mark.parametrize("available", {False, sha256_pair.AVAILABLE})
@pytest.mark.parametrize("name", "abc")
def test_damage_in_either_of_a_pair_or_in_the_odd_one_out_is_named(store, rng, monkeypatch, name, available):
    monkeypatch.setattr(sha256_pair, "AVAILABLE", available)
    value = {each: gradient(rng, (300, 200)) for each in "abc"}
    assert_same(cold(store).get(cid := store.put(value)), value)
    flip(store, block_key(block := first_block(store, cid, name)))
    with pytest.raises(CorruptError, match=f"'{name}' of {cid}: block {block} is damaged"):
        cold(store).get(cid)
