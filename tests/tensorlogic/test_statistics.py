import ml_dtypes
import numpy as np
import pytest

from tests.helpers import TUNED, gradient, random_bits


def measured(store, array):
    info = store.info(store.put(array, codec="fingerprint")).tensors[""]
    return info.norm, info.mean, info.max_abs, info.zeros, info.nonfinite


def plain(array):
    with np.errstate(all="ignore"):
        wide = array.astype(np.complex128 if array.dtype.kind == "c" else np.float64).ravel()
    finite = wide[np.isfinite(wide)]
    floats = np.linalg.norm(finite), finite.real.mean(), abs(finite).max()
    return *(pytest.approx(each, rel=1e-7, abs=0) for each in floats), (wide == 0).sum(), len(wide) - len(finite)


@pytest.mark.parametrize("dtype", [*TUNED, "f8", "c8", ml_dtypes.float8_e5m2], ids=str)
def test_statistics_match_numpy_and_leave_out_non_finite_values(store, rng, dtype):
    array = gradient(rng, (700, 1100), dtype)
    assert measured(store, array) == plain(array)
    array[3, :5], array[650, :4] = [np.nan, np.inf, -np.inf, 0.0, -0.0], np.nan
    assert measured(store, array) == plain(array)
    assert measured(store, array)[4] == 7


@pytest.mark.parametrize("dtype", [*TUNED, "i1", "u8", "i8"], ids=str)
def test_statistics_hold_over_a_types_whole_range(store, rng, dtype):
    array = random_bits(rng, (10_000,), dtype)
    assert measured(store, array) == plain(array)


@pytest.mark.parametrize("dtype", TUNED, ids=str)
def test_denormals_are_not_zeros(store, dtype):
    array = np.arange(100, dtype=f"u{dtype.itemsize}").view(dtype)
    assert measured(store, array) == plain(array)
    assert measured(store, array)[3] == 1


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_a_norm_neither_overflows_nor_vanishes(store, scale):
    assert measured(store, np.array([3, -4]) * scale)[:3] == pytest.approx((5 * scale, -0.5 * scale, 4 * scale), abs=0)


def test_nothing_finite_measures_zero(store):
    assert measured(store, np.zeros((0, 3), "f4")) == (0, 0, 0, 0, 0)
    assert measured(store, np.full(3, np.nan, "f4")) == measured(store, np.full(3, np.inf)) == (0, 0, 0, 0, 3)
