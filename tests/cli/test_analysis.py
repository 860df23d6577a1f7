import csv
import io
import json
import os

import numpy as np
import pandas as pd
import pytest

import gradstore
from gradstore import tensorlogic as tl
from tests.helpers import trajectory


@pytest.fixture
def store(run, rng):
    """Holds "good", and "bad", which has a spike in one value of "w" at step 8."""
    with gradstore.open(".gradstore") as opened:
        for step, w in enumerate(trajectory(rng, 10)):
            opened.put({"w": w, "b": w[0]}, ref="good", meta={"loss": 1 / (step + 1)})
            w[5, 7] += 1e4 * (step == 8)
            opened.put({"w": w, "b": w[0]}, ref="bad")
        yield opened


def test_diverge_exits_1_and_suggests_the_diff_that_names_the_value(run, store):
    status, out, _ = run("diverge good bad")
    assert (status, out.splitlines()[0]) == (1, "step 8: 'w' differs")
    status, out, _ = run(out.split("gradstore ")[1])
    assert (status, out.splitlines()[1].split()[4:8]) == (1, ["1", "[5,", "7]", "1e+04"])
    assert json.loads(run("diverge good bad --json").out)["tensors"] == ["w"]
    assert json.loads(run("diff good@8 bad@8 --json").out)[0]["first_index"] == [5, 7]
    assert run("diverge good bad@7")[:2] == (
        0,
        "no difference in what the runs share; good ends at step 9, and bad@7 at step 7\n",
    )
    assert run("diverge good bad --atol 1e5 --json") == (0, "null\n", "")
    assert run("diff good bad") == run("diff good@8 bad@8 -n b") == (0, "no difference\n", "")


@pytest.mark.filterwarnings("default:some tensors")
def test_the_second_run_may_be_in_another_store_and_warnings_go_to_stderr(run, store):
    with gradstore.open("other") as other:
        other.put({"w": store.get("good@0")["w"] * np.float32(1 + 1e-6)}, ref="good", codec="fingerprint")
    assert run("diverge good good --other other").status == run("diff good@0 good --other other").status == 1
    status, _, err = run("diverge good good --other other --rtol 1e-4")
    assert (status, err.startswith("gradstore: warning: some tensors, such as 'w', have no exact payload")) == (0, True)
    assert run("report good good --other other -o two.html") == (0, "", "")


def test_scan_exits_1_on_a_finding(run, store):
    assert run("scan good") == (0, "no findings\n", "")
    status, out, _ = run("scan bad")
    assert (status, out.splitlines()[1].split()[:3]) == (1, ["8", "spike", "w"])
    assert [each["step"] for each in json.loads(run("scan bad --json").out)] == [8]
    assert run("scan bad --spike-factor 1000").status == run("scan bad -n b").status == 0


def test_log_prints_the_table_as_csv_and_as_json(run, store):
    expected = pd.DataFrame(tl.table(store, "good"))
    printed = pd.read_csv(io.StringIO(run("log good --csv").out))
    pd.testing.assert_frame_equal(printed, expected, rtol=1e-12, atol=0)
    assert pd.read_csv(io.StringIO(run("log good --csv -n 2").out))["step"].tolist() == [8, 9]
    newest = json.loads(run("log good --json -n 3").out)
    assert [each["statistics"]["w/norm"] for each in newest] == expected["w/norm"].tolist()[:-4:-1]
    assert (run("log good --json -n 0").out, run("log good --csv -n 0").out) == ("[]\n", "step,cid,norm,nonfinite\n")


def test_in_csv_a_gap_is_empty_and_no_cell_is_a_formula_or_an_escape_code(run):
    with gradstore.open(".gradstore") as store:
        meta = {"=A1": "=HYPERLINK(1)", "b": " @x", "c": '\t"1",\n\x1b[2J', "d": -1.5, "loss": float("nan")}
        store.put({"-w": np.ones(2)}, ref="run", meta=meta)
        store.put({}, ref="run")
    first, second = csv.DictReader(io.StringIO(run("log --csv").out))
    assert [first[key] for key in ("'=A1", "b", "c", "d")] == ["'=HYPERLINK(1)", "' @x", '\\t"1",\\n\\x1b[2J', "-1.5"]
    assert (first["loss"], second["loss"], first["'-w/mean"], second["'-w/mean"]) == ("", "", "1.0", "")


def test_no_verb_prints_an_escape_code(run):
    nasty = "\x1b[2J\n\u202e\ud800"
    with gradstore.open(".gradstore") as store:
        store.put({nasty: np.ones(2), "text": nasty}, ref="a")
        store.put({nasty: np.full(2, np.nan), "text": nasty * 2}, ref="b")
    for line in ("diverge a b", "diff a b", "scan b", "explain a", "aggregate a b", "log a --csv"):
        _, out, err = run(line)
        assert "\\x1b[2J\\n\\u202e\\ud800" in out + err
        assert all(text.isprintable() for text in (out + err).split("\n"))


def test_explain_lists_tensors_or_one_tensors_operations(run, store):
    assert [line.split()[0] for line in run("explain good@2").out.splitlines()[1:3]] == ["w", "b"]
    *bases, result = [line.split() for line in run("explain good@2 w").out.splitlines()[2:5]]
    assert [(each[0], each[2]) for each in bases] == [("base", "0"), ("base", "1")]
    assert result[:5] == ["result", "2", "lossless", "(1", "predicted)"]
    assert json.loads(run("explain good@2 w --json").out)["bytes_read"] == tl.explain(store, "good@2", "w").bytes_read
    store.put(np.arange(99.0), ref="lossy", codec="sign")
    store.put(np.arange(99.0), ref="print", codec="fingerprint")
    assert f"relative L2 error {store.info('lossy').tensors[''].error:.3g}" in run("explain lossy").out
    assert "there is no payload" in run("explain print").out


def test_aggregate_prints_the_cid_of_what_the_api_gives(run, store):
    out = run("aggregate good@3 bad@8 -w 3,1 --clip 500 -r both").out
    assert (
        out.strip()
        == str(store.refs["both"])
        == str(tl.aggregate(store, ["good@3", "bad@8"], weights=[3, 1], clip=500))
    )


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("diverge good", "B"),
        ("diverge good bda", "no ref or version 'bda'"),
        ("diverge good bad --rtol -1", "rtol"),
        ("diverge good bad --other nowhere", "no store"),
        ("diff good bad -n x", "'x'"),
        ("diff good bad -a x", "attachment"),
        ("scan", "name a revision"),
        ("scan bad --spike-factor nan", "spike_factor"),
        ("explain good x", "'x'"),
        ("log good --csv --json", "one of"),
        ("aggregate good bad -w 1;2", "--weights"),
        ("aggregate good bad --method max", "'max'"),
        ("aggregate good@1 bad@1 -r good", "'good' is at"),
        ("report good", "--output"),
        ("report good -o data.mdb", ".html"),
        ("report good -o nowhere/x.html", "folder"),
        ("report good bda -o x.html", "'bda'"),
        ("report good --other .gradstore -o x.html", "second run"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(run, store, line, named):
    status, out, err = run(line)
    assert (status, out, err.count("\n"), os.listdir(), store.heads) == (2, "", 1, [".gradstore"], [])
    assert named in err
