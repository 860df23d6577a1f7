import numpy as np
import pytest

from gradstore.runtime import gemm


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("order", ["CC", "FC", "CF", "FF"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 3, 7), (6, 256, 16), (97, 257, 17), (200, 600, 1), (1, 30, 100)])
def test_a_product_of_small_integers_is_exact_at_any_shape_and_order(rng, dtype, order, shape):
    left, right = rng.integers(-99, 99, shape[:2]), rng.integers(-99, 99, shape[1:])
    assert np.array_equal(gemm.product(left.astype(dtype, order[0]), right.astype(dtype, order[1])), left @ right)


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 3, 7), (97, 513, 17), (200, 600, 1)])
def test_a_product_of_pairs_is_exact_at_any_shape(rng, shape):
    left, right = rng.integers(-(2**15), 2**15, shape[:2]), rng.integers(-99, 99, shape[1:])
    assert np.array_equal(gemm.product(gemm.paired(left.T).T, gemm.paired(right)), left @ right)


def test_a_float32_product_can_be_added_to_a_float64_one(rng):
    left, right = rng.integers(-99, 99, (50, 9)), rng.integers(-99, 99, (9, 21))
    first = gemm.multiply(left.astype("f4"), gemm.panels(right.astype("f4")))
    both = gemm.multiply(left * 2.0**30, gemm.panels(right.astype("f8")), first)
    assert np.array_equal(both[:, :21], left @ right * (2**30 + 1))


def test_shapes_that_do_not_fit_never_reach_the_kernel():
    with pytest.raises(ValueError, match="cannot multiply"):
        gemm.product(np.ones((3, 4)), np.ones((5, 6)))
