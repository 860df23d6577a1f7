"""Long scalars that are stored as patches of their parent's."""

import io

import numpy as np
import pytest
import zstandard

import gradstore
from gradstore.history.patches import apply_patches, make_patch

NOISE = np.random.default_rng(0).bytes(100_000)


def edited(step):
    return {"log": NOISE[: 1000 * step] + b"%d" % step + NOISE[1000 * step :]}


def test_long_scalars_that_change_little_take_little_room(store):
    versions = [store.put(edited(step), ref="run") for step in range(40)]
    store.export_car("run", file := io.BytesIO())
    assert file.tell() < 5 * len(NOISE)
    assert store.info(versions[9]).digest == store.info(store.put(edited(9))).digest
    assert [store.get(each) for each in versions] == list(map(edited, range(40)))
    assert store.verify(deep=True).ok


def test_a_patch_that_is_cut_short_or_too_large_is_corrupt():
    patch = make_patch(NOISE, edited(5)["log"])
    assert apply_patches(NOISE, [patch]) == edited(5)["log"]
    for at in range(len(patch)):
        with pytest.raises(gradstore.CorruptError):
            apply_patches(NOISE, [patch[:at]])
    with pytest.raises(gradstore.CorruptError, match="outside the limits"):
        apply_patches(NOISE, [zstandard.compress(bytes(1 << 25))])
