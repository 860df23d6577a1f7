import math

import numpy as np
import pytest
import torch

from gradstore import CorruptError, InvalidInputError
from gradstore.codecs import compression_ratio, decode_delta, encode_delta
from tests.helpers import TUNED, assert_same, gradient, trajectory


@pytest.mark.parametrize("dtype", [*TUNED, np.dtype("f8"), np.dtype("c8")], ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (90, 9000)])
def test_a_delta_gives_the_target_back(rng, dtype, shape):
    base, target = map(np.asarray, trajectory(rng, 2, shape, dtype))
    result = decode_delta(base, encode_delta(base, target))
    assert_same(result, target)
    assert result.flags.writeable


def test_a_near_base_shrinks_the_delta_and_a_far_one_does_no_harm(rng):
    base, target = trajectory(rng, 2, (300, 300))
    assert len(encode_delta(target, target)) < 30
    assert len(encode_delta(base, target)) < 0.56 * target.nbytes
    assert len(encode_delta(gradient(rng, (300, 300)), target)) < 0.84 * target.nbytes


def test_frameworks_and_layouts_give_one_delta(rng):
    base, target = trajectory(rng, 2)
    assert encode_delta(torch.from_numpy(base), np.asfortranarray(target.astype(">f4"))) == encode_delta(base, target)


def test_a_wrong_base_is_refused(rng):
    base, target = trajectory(rng, 2)
    with pytest.raises(InvalidInputError, match="not the base"):
        decode_delta(target, encode_delta(base, target))
    with pytest.raises(InvalidInputError, match=r"float32\[96, 160\] but the target is float32\[160, 96\]"):
        encode_delta(base, target.T)
    with pytest.raises(InvalidInputError, match="the base must be a dense array"):
        encode_delta([1.0], target)


def test_every_cut_and_flip_is_noticed(rng):
    base, target = trajectory(rng, 2, (8, 20))
    data = encode_delta(base, target)
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]):
            with pytest.raises(CorruptError):
                decode_delta(base, damaged)


def test_the_ratio_is_original_over_compressed():
    assert [compression_ratio(*sizes) for sizes in [(100, 25), (10, 20), (0, 0), (5, 0)]] == [4, 0.5, 1, math.inf]
    with pytest.raises(InvalidInputError):
        compression_ratio(-1, 1)
