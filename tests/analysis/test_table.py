import numpy as np
import pandas as pd
import polars as pl
import pytest

import gradstore
from gradstore import tensorlogic as tl
from tests.helpers import block_key, flip


def test_the_columns_match_info_while_tensors_come_and_go(store, rng):
    for step in range(0, 150, 2):
        value = {f"t{n}": rng.normal(size=5).round() for n in rng.permutation(9)[: 9 if step < 80 else 4]}
        value["always"] = np.array([np.nan] * (step == 10) + [3, 4])
        store.put(value, ref="run", step=step, codec="sign", meta={"loss": step / 2})
    columns, versions = tl.table(store, "run"), list(store.log("run"))[::-1]
    assert list(columns)[:5] == ["step", "cid", "loss", "norm", "nonfinite"]
    assert (columns["step"].tolist(), columns["cid"]) == (list(range(0, 150, 2)), [str(each.cid) for each in versions])
    for name in ("t0", "t8", "always"):
        for statistic in ("norm", "mean", "max_abs", "zeros", "nonfinite"):
            expected = [getattr(each.tensors.get(name), statistic, np.nan) for each in versions]
            np.testing.assert_array_equal(columns[f"{name}/{statistic}"], expected)
    totals = [np.linalg.norm([tensor.norm for tensor in each.tensors.values()]) for each in versions]
    np.testing.assert_allclose(columns["norm"], totals)
    assert (columns["nonfinite"].nonzero()[0].tolist(), columns["always/zeros"].dtype) == ([5], np.int64)
    part = tl.table(store, "run", names="al*", start=3, stop=8)
    assert (part["step"].tolist(), part["norm"].tolist(), len(part)) == ([4, 6], [5, 5], 10)
    assert pl.DataFrame(tl.table(store, "run", start=999)).shape == (0, 4)


def test_pandas_and_polars_take_any_meta(store):
    first = {
        "n": 1,
        "x": 1,
        "ok": True,
        "mixed": 1,
        "step": "mine",
        "eval": {"top": 0.5},
        7: [1, b"\xff"],
        "\ud800": "\ud800",
    }
    store.put(np.ones(2), ref="run", meta=first)
    store.put(np.ones(2), ref="run", meta={"n": 2, "x": 2.5, "mixed": "two", "huge": 10**5000})
    columns = tl.table(store, "run")
    polars, pandas = pl.DataFrame(columns), pd.DataFrame(columns)
    assert polars.shape == pandas.shape == (2, 18)
    assert [polars[name].dtype for name in ("step", "n", "x", "ok")] == [pl.Int64, pl.Int64, pl.Float64, pl.Boolean]
    assert (
        polars.row(0, named=True).items()
        >= {
            "ok": True,
            "mixed": "1",
            "meta/step": "mine",
            "eval/top": 0.5,
            "7": "[1, ff]",
            "\\ud800": "\\ud800",
            "huge": None,
        }.items()
    )
    assert pandas["eval/top"].isna().tolist() == [False, True]


def test_a_summary_of_many_pages_is_read_and_a_damaged_one_is_reported(store):
    store.put({f"t{n}": np.full(1, n) for n in range(4000)}, ref="wide", codec="fingerprint")
    assert tl.table(store, "wide", names="t3999")["t3999/norm"].tolist() == [3999]
    store.put({f"t{n}": np.ones(1) for n in range(9)}, ref="run")
    flip(store, block_key(store.info("run")._node.fields["value"]["summary"]["pages"][0][1]))
    with pytest.raises(gradstore.CorruptError):
        tl.table(store, "run")
