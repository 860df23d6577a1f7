"""Histories for the transfer tests, and checks that a copy is complete."""

import io

import numpy as np

from gradstore.ipld import car
from tests.helpers import assert_same, trajectory


def grow(store, rng, count, ref="run", shape=(48, 64)):
    """Steps with a chain of deltas, a tensor that never changes, and an attachment. It returns their values."""
    frozen = np.arange(3000, dtype="f4")
    values = [{"moving": moving, "frozen": frozen} for moving in trajectory(rng, count, shape)]
    for value in values:
        store.put(value, ref=ref, meta={"loss": float(rng.random())}, attachments={"note": rng.random(3)})
    return values


def bulky(store, rng, count, ref="run", megabytes=1):
    for _ in range(count):
        store.put(rng.integers(256, size=megabytes << 20, dtype=np.uint8), ref=ref, codec="raw")


def assert_copy(copy, store, revision="run"):
    """`copy` verifies, and has the same versions, values, expiry state and boundaries as `store`."""
    assert copy.verify(deep=True).problems == []
    for ours, theirs in zip(copy.log(revision), store.log(revision), strict=True):
        assert (ours.cid, ours.expired, ours.boundary) == (theirs.cid, theirs.expired, theirs.boundary)
        if not ours.expired:
            assert_same(copy.get(ours), store.get(theirs))


def exported(store, revisions="run", **options):
    store.export_car(revisions, file := io.BytesIO(), **options)
    return file.getvalue()


def sections(data):
    reader = car.Reader(io.BytesIO(data), "the file")
    return reader.roots, [(section.link, bytes(section.data)) for section in reader]


def joined(roots, blocks):
    return car.header(roots) + b"".join(car.block_start(link, len(data)) + data for link, data in blocks)


def is_empty(store):
    return not store.refs and not store.heads and not store.rescue().heads
