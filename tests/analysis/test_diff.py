import ml_dtypes
import numpy as np
import pytest

import gradstore
from gradstore import tensorlogic as tl
from tests.helpers import gradient, words


def only(store, a, b, **options):
    [found] = tl.diff(store, store.put(a), store.put(b, **options))
    return found


def test_each_kind_of_difference_is_named_and_equal_tensors_are_not_read(store, rng, reads):
    same = gradient(rng, (300, 300))
    a = store.put({"same": same, "gone": np.ones(2), "grown": np.ones(2), "lr": 0.1, "grad": np.ones(1)})
    b = store.put({"same": same, "new": np.ones(3), "grown": np.ones((2, 2)), "lr": 0.2, "grad": None}, codec="raw")
    reads.clear()
    assert [(each.name, each.kind, each.before, each.after) for each in tl.diff(store, a, b)] == [
        ("gone", "removed", "float64[2]", None),
        ("grown", "reshaped", "float64[2]", "float64[2, 2]"),
        ("grad", "reshaped", "float64[1]", "None"),
        ("lr", "changed", "0.1", "0.2"),
        ("new", "added", None, "float64[3]"),
    ]
    assert all(link.is_node for link in reads)
    assert [each.name for each in tl.diff(store, a, b, names="g*n*")] == ["gone", "grown"]
    with pytest.raises(gradstore.NotFoundError, match="did you mean 'grown'"):
        tl.diff(store, a, b, names="grwn")


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.complex128, np.int16])
def test_the_measures_match_numpy(store, rng, dtype):
    a = (100 * rng.normal(size=(700, 500))).astype(dtype) * (1j if dtype is np.complex128 else dtype(1))
    b = a.copy()
    b[600:, 17:] = (a[600:, 17:] + 64).astype(dtype)
    x, y = (each.astype(complex).ravel() for each in (a, b))
    found = only(store, a, b)
    assert (found.first_index, found.differing, found.nonfinite) == ((600, 17), 100 * 483, 0)
    assert found.max_abs == abs(x - y).max()
    assert found.relative_l2 == pytest.approx(np.linalg.norm(x - y) / np.linalg.norm(x), rel=1e-12)
    assert found.cosine == pytest.approx(np.vdot(x, y).real / np.linalg.norm(x) / np.linalg.norm(y), rel=1e-12)


def test_zeros_nans_and_huge_values_are_measured_correctly(store):
    zero = only(store, np.array([1.0, 0.0]), np.array([1.0, -0.0]))
    assert (zero.first_index, zero.max_abs, zero.cosine) == ((1,), 0, 1)
    nan = only(store, np.array([np.nan, 1, 3, 4]), np.array([np.nan, np.inf, 3, 5]))
    assert (nan.first_index, nan.differing, nan.nonfinite, nan.max_abs, nan.relative_l2) == ((1,), 2, 1, np.inf, 0.2)
    assert only(store, np.ones(2), np.array([1, np.nan])).relative_l2 == np.inf
    huge = only(store, np.array([3e300, 0]), np.array([3e300, 4e300]))
    assert (huge.relative_l2, huge.cosine) == pytest.approx((4 / 3, 0.6))
    assert only(store, np.array([2**62]), np.array([2**62 + 1])).max_abs == 1
    from_nothing = only(store, np.array(0.0), np.array(2.0))
    assert (from_nothing.first_index, from_nothing.relative_l2, from_nothing.cosine) == ((), np.inf, None)
    cast = only(store, np.array([1, 1.001], "f4"), np.array([1, 1.001], ml_dtypes.bfloat16))
    assert (cast.kind, cast.after, cast.first_index) == ("changed", "bfloat16[2]", (1,))
    assert only(store, np.ones(0, "f4"), np.ones(0, "f8")).differing == 0


def test_a_tensor_without_a_payload_has_no_measures_but_the_other_tensors_do(store):
    a, b = {"x": np.ones(3), "y": np.ones(3)}, {"x": np.zeros(3), "y": np.zeros(3)}
    found = tl.diff(store, store.put(a), store.put(b, codec={"x": "fingerprint"}))
    assert [(each.kind, each.max_abs) for each in found] == [("changed", None), ("changed", 1)]


def test_a_codecs_error_is_distinguished_from_a_change(store, rng):
    x = gradient(rng)
    recoded = only(store, x, x, codec="quantize:bits=4")
    stored = store.info(store.put(x, codec="quantize:bits=4")).tensors[""]
    assert (recoded.kind, recoded.lossy) == ("recoded", True)
    assert (recoded.relative_l2, recoded.max_abs) == pytest.approx((stored.error, stored.max_error))
    words(y := x.copy())[0, 0] ^= 1
    assert (only(store, x, y, codec="sign").kind, only(store, x, y).lossy) == ("changed", False)


def test_attachments_and_other_stores_are_compared_too(store, tmp_path):
    a = store.put(1, attachments={"w": np.ones(2)})
    with gradstore.open(tmp_path / "other") as other:
        b = other.put(1, attachments={"w": np.array([1.0, 4.0])})
        assert tl.diff(store, a, b, other=other) == []
        assert tl.diff(store, a, b, other=other, attachment="w")[0].max_abs == 3
