import ml_dtypes
import numpy as np
import pytest
from scipy.stats import trim_mean

import gradstore
from gradstore import tensorlogic as tl
from tests.helpers import assert_same, snapshot

WEIGHTS = [3, 1, 0, 2, 0.5, 1]


@pytest.mark.parametrize(
    ("method", "options", "expected"),
    [
        ("mean", {}, lambda x: x.mean(axis=0)),
        ("mean", {"weights": WEIGHTS}, lambda x: np.average(x, axis=0, weights=WEIGHTS)),
        ("weighted_mean", {"weights": np.array(WEIGHTS)}, lambda x: np.average(x, axis=0, weights=WEIGHTS)),
        ("sum", {"weights": [1, -1, 0, 0, 0, 0]}, lambda x: x[0] - x[1]),
        ("sum", {}, lambda x: x.sum(axis=0)),
        ("momentum", {"beta": 0.5}, lambda x: ((((x[0] / 2 + x[1]) / 2 + x[2]) / 2 + x[3]) / 2 + x[4]) / 2 + x[5]),
        ("median", {}, lambda x: np.median(x, axis=0)),
        ("trimmed_mean", {"trim": 0.2}, lambda x: trim_mean(x, 0.2)),
    ],
)
@pytest.mark.parametrize("clip", [None, 30.0])
def test_each_method_gives_its_definition_and_is_recorded(store, rng, method, options, expected, clip):
    w = rng.standard_normal((6, 20, 10), np.float32) * np.arange(1, 7, dtype="f4")[:, None, None]
    h, counts = rng.normal(size=(6, 5)).astype(ml_dtypes.bfloat16), rng.integers(99, size=6)
    cids = [store.put({"w": w[n], "more": [h[n], None, "text", np.array(counts[n])]}) for n in range(6)]
    result = tl.aggregate(store, cids, method, clip=clip, ref="all", meta={"round": 1}, **options)

    w, h = w.astype(float), h.astype(float)
    scales = np.minimum((clip or np.inf) / np.sqrt((w**2).sum(axis=(1, 2)) + (h**2).sum(axis=1)), 1)
    got, version = store.get("all"), store.info(result)
    assert (got["w"].dtype, got["more"][0].dtype, got["more"][1:3]) == (np.float32, ml_dtypes.bfloat16, [None, "text"])
    np.testing.assert_allclose(got["w"], expected(w * scales[:, None, None]), rtol=1e-7, atol=1e-12)
    np.testing.assert_allclose(got["more"][0].astype(float), expected(h * scales[:, None]), rtol=2**-8)
    assert got["more"][3] == pytest.approx(expected(counts))
    assert (version.parents, version.meta["round"], store.heads) == (tuple(cids), 1, [])
    recorded = version.meta["aggregate"]
    assert (recorded["method"], recorded.get("clip")) == (method, clip)
    assert all(np.array_equal(recorded[key], value) for key, value in options.items())
    assert recorded.get("scales", [1] * 6) == pytest.approx(scales)


def test_large_tensors_are_combined_piece_by_piece(store, rng):
    arrays = rng.standard_normal((3, 700, 600), np.float32)
    cids = [store.put(each, codec="raw") for each in arrays]
    assert_same(store.get(tl.aggregate(store, cids, "median")), np.median(arrays, axis=0))
    assert_same(store.get(tl.aggregate(store, cids, "sum")), arrays.sum(axis=0, dtype=float).astype("f4"))


def test_lossy_inputs_are_clipped_by_what_they_decode_to(store):
    cid = store.put(np.array([4.0, 3.0, 3.0, 3.0]), codec="topk:k=1")
    assert store.get(tl.aggregate(store, [cid], clip=2)).tolist() == [2, 0, 0, 0]


def test_the_median_outvotes_a_nan_that_is_allowed(store):
    cids = [store.put(np.array([value])) for value in (1.0, np.nan, 2.0)]
    assert store.get(tl.aggregate(store, cids, "median", allow_nonfinite=True)).tolist() == [2]


GOOD = {"w": np.full(2, 6e4, "f2"), "lr": 0.1}


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        (GOOD | {"w": np.array([1, np.nan], "f2")}, {}, "'w' of bad has non-finite"),
        (GOOD | {"w": np.array([1, np.inf], "f2")}, {"method": "median", "clip": 1}, "'w' of bad has non-finite"),
        (GOOD, {"method": "sum"}, "'w' of the sum has non-finite"),
        (GOOD | {"w": np.ones(1, "f2")}, {}, r"bad: 'w' is float16\[1\] there, but float16\[2\] in good"),
        (GOOD | {"w": np.ones(2, "f4")}, {}, "float32"),
        ({"lr": 0.1}, {}, "'w' is missing there"),
        (GOOD | {"x": np.ones(1)}, {}, "but missing in good"),
        (GOOD | {"lr": 0.2}, {}, "'lr' is 0.2 there"),
        (GOOD, {"method": "meen"}, "did you mean 'mean'"),
        (GOOD, {"weights": [1]}, "list of 2 numbers"),
        (GOOD, {"method": "weighted_mean"}, "list of 2 numbers"),
        (GOOD, {"weights": {0: 3, 1: 1}}, "list of 2 numbers"),
        (GOOD, {"weights": {3, 1}}, "list of 2 numbers"),
        (GOOD, {"weights": [1e308, 1e308]}, "scale them down"),
        (GOOD, {"weights": [1, -1]}, "from 0 up"),
        (GOOD, {"weights": [1, float("nan")]}, "finite"),
        (GOOD, {"weights": [1, 10**400]}, "finite"),
        (GOOD, {"weights": [0, 0]}, "all be 0"),
        (GOOD, {"method": "median", "weights": [1, 2]}, "median takes no weights"),
        (GOOD, {"method": "trimmed_mean", "trim": 0.5}, "below 0.5"),
        (GOOD, {"method": "momentum", "beta": 2}, "from 0 to 1"),
        (GOOD, {"clip": 0}, "above 0"),
        (GOOD, {"meta": {"aggregate": 1}}, "'aggregate'"),
        (GOOD, {"revisions": []}, "at least one"),
        (GOOD, {"revisions": "good"}, "a list"),
    ],
)
def test_an_invalid_call_names_its_mistake_and_writes_nothing(store, second, options, message):
    store.put(GOOD, ref="good")
    store.put(second, ref="bad")
    before = snapshot(store)
    with pytest.raises(gradstore.InvalidInputError, match=message):
        tl.aggregate(store, **({"revisions": ["good", "bad"]} | options))
    assert snapshot(store) == before


def test_complex_numbers_have_a_mean_and_no_median(store):
    cids = [store.put(np.array([value], "c8")) for value in (1j, 3)]
    assert_same(store.get(tl.aggregate(store, cids)), np.array([1.5 + 0.5j], "c8"))
    with pytest.raises(gradstore.InvalidInputError, match="complex"):
        tl.aggregate(store, cids, "median")


def test_a_compressor_carries_what_one_round_lost_into_the_next(store):
    workers = [store.put(np.array([4, value], "f4")) for value in (2, 4)]
    server = gradstore.Compressor("topk:k=1", feedback="residual")
    rounds = [store.get(tl.aggregate(store, workers, codec=server)).tolist() for _ in range(2)]
    assert rounds == [[4, 0], [0, 6]]
