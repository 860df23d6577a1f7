import os

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradstore import CorruptError
from gradstore.codecs import Lossless, tiles
from gradstore.values.dtypes import from_numpy
from tests.helpers import (
    TUNED,
    assert_same,
    clipped,
    gradient,
    nudged,
    python,
    random_bits,
    showcase,
    trajectory,
    words,
)
from tests.reference import chunks


def encode(array, *bases):
    dtype = from_numpy(array.dtype)
    return Lossless().for_dtype(dtype).encode(tiles.read_only(words(array)), dtype, read_only_words(bases)).data


def read_only_words(arrays):
    return [tiles.read_only(words(array)) for array in arrays]


def decode(chunk, like, *bases):
    out = np.full_like(words(like), 0x55)
    Lossless().decode(memoryview(chunk), from_numpy(like.dtype), read_only_words(bases), out)
    return out.view(like.dtype)


def bits_per_value(array, *bases):
    chunk = encode(array, *bases)
    assert_same(decode(chunk, array, *bases), array)
    return 8 * len(chunk) / array.size


@st.composite
def histories(draw):
    """A tile and up to two bases, at any scale, similar or not, with zeros, dead bits and arbitrary words."""
    rng, dtype = np.random.default_rng(draw(st.integers(0, 2**32))), draw(st.sampled_from(TUNED))
    shape = draw(st.sampled_from([(1, 129), (1, 5000), (7, 33), (64, 65), (130, 47)]))
    scale = 2.0 ** draw(st.integers(*((-26, 15) if dtype == np.float16 else (-150, 127))))
    rate, spread = 2.0 ** draw(st.integers(-24, 0)), draw(st.sampled_from([0, 2, 30]))
    zeros, junk = draw(st.sampled_from([0, 0.004, 0.5, 0.99])), draw(st.sampled_from([0, 0.002, 0.1]))
    dead = draw(st.integers(0, 23)) % (chunks.MANTISSA[dtype.name] + 1) * draw(st.booleans())
    live_rows, factor = (
        rng.random((shape[0], 1)) >= draw(st.sampled_from([0, 0.5])),
        np.exp2(spread * rng.normal(size=shape[1])),
    )
    arrays, clip = [], draw(st.sampled_from([1, 1, 0.7312]))
    for exact in trajectory(rng, 3, shape, np.float64, rate):
        with np.errstate(all="ignore"):
            array = (exact * scale * factor * (rng.random(shape) >= zeros)).astype(dtype)
            array = array if clip == 1 else array.astype(ml_dtypes.bfloat16).astype(dtype) * dtype.type(clip)
        bits = np.where(rng.random(shape) < junk, words(random_bits(rng, shape, dtype)), words(array))
        arrays.insert(0, (bits * live_rows >> dead << dead).view(dtype))
    return arrays[: draw(st.integers(1, 3))]


@settings(max_examples=1500)
@given(histories())
def test_any_tile_is_exact_in_the_package_and_in_the_reference_reader(arrays):
    array, *bases = arrays
    chunk = encode(array, *bases)
    assert len(chunk) <= array.nbytes
    assert_same(decode(chunk, array, *bases), array)
    plain = chunks.decode(chunk, array.shape, words(array).dtype, array.dtype.name, [words(base) for base in bases])
    assert_same(plain, words(array))


@pytest.mark.parametrize(("dtype", "mantissa"), [(np.float32, 23), (ml_dtypes.bfloat16, 7)])
def test_row_and_column_scales_cost_next_to_nothing(rng, dtype, mantissa):
    gaussian_entropy = mantissa + 3.47
    assert bits_per_value(gradient(rng, (512, 512), dtype)) < gaussian_entropy + 0.12


@pytest.mark.parametrize("octaves", [2, 6, 10])
def test_denormal_float16_costs_about_its_entropy(rng, octaves):
    array = (rng.normal(size=(512, 512)) * 2.0 ** (octaves - 24)).astype(np.float16)
    shares = np.unique(words(array), return_counts=True)[1] / array.size
    assert bits_per_value(array) < -(shares * np.log2(shares)).sum() + 0.2


def test_zeros_dead_bits_and_a_constant_sign_are_free(rng):
    dense = gradient(rng, (512, 512))
    full = bits_per_value(dense)
    rows, columns, scattered = rng.random((512, 1)) < 0.5, rng.random(512) < 0.5, rng.random((512, 512)) < 0.5
    assert bits_per_value(np.where(rows & columns, dense, 0)) < full * (rows & columns).mean() + 0.05
    assert bits_per_value(dense * scattered) < full / 2 + 1 + 0.6  # a bit for the mask, and the zeros' signs
    assert bits_per_value(dense.astype(ml_dtypes.bfloat16).astype(np.float32)) < full - 15.9
    assert bits_per_value(abs(dense)) < full - 0.99


def test_sums_of_16_bit_gradients_do_not_pay_for_their_zero_bits(rng):
    parts = rng.normal(size=(2, 256, 256)).astype(ml_dtypes.bfloat16).astype(np.float32)
    assert bits_per_value(parts[0] + parts[1]) < 15


def test_copied_rows_and_few_distinct_values_are_noticed(rng):
    assert bits_per_value(np.tile(rng.normal(size=64).astype(np.float32), (500, 1))) < 0.5
    assert bits_per_value(rng.choice(rng.normal(size=4).astype(np.float32), (256, 256))) < 5


@pytest.mark.parametrize("precision", TUNED[1:], ids=str)
def test_clipping_an_autocast_gradient_barely_changes_its_size(rng, precision):
    array = clipped(rng, (512, 512), precision) * (rng.random((512, 1)) < 0.9)
    assert (
        bits_per_value(array) < bits_per_value((array / np.float32(0.7312)).astype(precision).astype(np.float32)) + 0.3
    )


@pytest.mark.parametrize("dtype", TUNED, ids=str)
def test_wide_copied_rows_and_runs_are_noticed(rng, dtype):
    rows = rng.normal(size=(64, 768)).astype(dtype)
    assert bits_per_value(rows[np.zeros(300, int)]) < 0.3
    assert bits_per_value(rows[rng.integers(64, size=300)]) < bits_per_value(rows) / 3
    assert bits_per_value(rows[:, :16].repeat(49, axis=1)) < 1.5


def test_each_ancestor_that_predicts_makes_the_chunk_smaller(rng):
    second, first, weights = trajectory(rng, 3, (256, 256))
    assert bits_per_value(weights, first, second) + 1 < bits_per_value(weights, first) < bits_per_value(weights) - 9


def test_a_base_that_predicts_nothing_is_not_used(rng):
    array = gradient(rng)
    assert encode(array, gradient(rng)) == encode(array)


@pytest.mark.parametrize("dtype", [*TUNED, np.dtype("f8"), np.dtype("i1")], ids=str)
def test_few_moved_values_cost_about_their_entropy(rng, dtype):
    base = (1000 * gradient(rng, (256, 256))).astype(dtype)
    assert bits_per_value(nudged(rng, base, 0.04), base) < 0.27  # H(0.04) is 0.242


def mangle_chunks():
    """Decode truncated and bit-flipped chunks of every mode. The only error allowed is CorruptError."""
    rng, refused = np.random.default_rng(0), 0
    denormal = {"denormal": (rng.normal(size=(32, 128)) * 1e-5).astype(np.float16)}
    zeros = {"denormal": np.zeros((32, 128), np.float16)}
    for second, first, tile in [*(showcase(rng, dtype, (32, 128)) for dtype in TUNED[:2]), (zeros, zeros, denormal)]:
        for name, array in tile.items():
            bases = first[name], second[name]
            chunk = encode(array, *bases)
            offsets = sorted({*range(min(len(chunk), 300)), *range(0, len(chunk), 23)})
            for at in offsets:
                with pytest.raises(CorruptError):
                    decode(chunk[:at], array, *bases)
                for mask in (1, 0x88):
                    try:
                        decode(chunk[:at] + bytes([chunk[at] ^ mask]) + chunk[at + 1 :], array, *bases)
                    except CorruptError:
                        refused += 1
    return refused


@pytest.mark.slow
def test_no_cut_or_flipped_chunk_takes_a_kernel_out_of_bounds(tmp_path):
    checked = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert int(python("from tests.codecs.test_lossless import *; print(mangle_chunks())", env=checked)) > 1000
