"""float16 arrays with the codec id `lossless/2` decode in every release. Never rewrite lossless-2.car."""

from pathlib import Path

import numpy as np

import gradstore
from tests.helpers import assert_same

FROZEN = Path(__file__).with_name("lossless-2.car")


def steps():
    """What the file holds: denormals in a whole and in a pruned tile, and then a delta."""
    hashes = (np.arange(64 * 64, dtype=np.uint64).reshape(64, 64) ** 3 * 2654435761 >> 11).astype(np.uint16)
    words = hashes & 0x8000 | (hashes & 0x7FFF) >> (np.arange(64, dtype=np.uint16) % 12 + 3)
    first = {"whole": words, "pruned": words * (np.arange(64) % 4 == 0)[:, None]}
    second = first | {"whole": words + (hashes % 16 == 0)}
    return [{name: each.view(np.float16) for name, each in step.items()} for step in (first, second)]


def test_the_frozen_arrays_decode():
    assert b"lossless/2" in FROZEN.read_bytes()
    with gradstore.open(FROZEN, "r") as store:
        assert_same([value for _, value in store.replay("run")], steps())
        assert store.info("run").tensors["whole"].codec == "lossless"
