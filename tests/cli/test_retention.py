import json
import os

import pytest

from tests.helpers import block_key, first_block, flip, gradient, overwrite, snapshot


@pytest.fixture
def run(run, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADSTORE", str(tmp_path / "store"))
    return run


@pytest.fixture
def head(store, rng):
    for ref in ["run"] * 5 + ["old"]:
        store.put(gradient(rng, (200, 200)), ref=ref)
    store.set_ref("best", "run@1")
    return store.put(gradient(rng))


def test_dry_runs_change_nothing_and_predict_what_is_freed(run, store, head):
    before, lines = snapshot(store), ("drop old --heads", "expire run --keep-last 1")
    dropped, expired = (json.loads(run(f"{line} --dry-run --json").out) for line in lines)
    assert dropped["dropped"] == {"old": str(store.refs["old"]), str(head): str(head)}
    assert (dropped["versions"], expired["expired"], expired["spared"], expired["spared_for"]) == (2, 2, 2, ["best"])
    assert "gc would then free 2 versions and 18" in run("drop old --heads -n").out
    assert snapshot(store) == before
    assert f"dropped the unnamed head {head}" in run(lines[0]).out
    assert "spared 2 versions that other refs or heads need: best" in run(lines[1]).out
    predicted, freed = json.loads(run("gc -n --json").out), json.loads(run("gc --json").out)
    assert predicted["freed_bytes"] == freed["freed_bytes"] == dropped["freed_bytes"] + expired["freed_bytes"]
    assert run("gc") == (0, "there is nothing to free\n", "")
    assert json.loads(run("compact -n --json").out)["freed_bytes"] > freed["freed_bytes"]
    assert json.loads(run("compact --json").out)["after_bytes"] == (store.path / "data.mdb").stat().st_size
    assert run("verify --deep") == (0, "versions checked: 5 (2 expired); problems: none\n", "")
    assert "5 versions, 2 of them expired, hold" in run("stats").out
    status, _, err = run(f"get run@2 -o {store.path.parent}/x.npy")
    assert (status, "run@2 has expired" in err) == (2, True)


def test_damage_is_named_by_verify_stops_gc_and_is_repaired_by_rescue(run, store, head):
    block, tip = first_block(store, "run"), store.refs["old"]
    flip(store, block_key(block))
    assert [each["block"] for each in json.loads(run("verify --json").out)["problems"]] == [str(block)]
    overwrite(store, b"ref:old", None)
    status, _, err = run("gc")
    assert (status, "`rescue`" in err) == (3, True)
    assert run("rescue") == (0, f"found {tip}, which is now an unnamed head\n", "")
    assert run("gc").status == 0


@pytest.mark.parametrize("line", ["drop x", "expire x --keep-last 1", "gc", "compact", "rescue"])
def test_these_verbs_create_no_store(run, tmp_path, line):
    status, _, err = run(line)
    assert (status, "no store" in err, os.listdir(tmp_path)) == (2, True, [])


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("drop", "--heads"),
        ("drop run rnu", "did you mean 'run'"),
        ("drop run@1", "neither"),
        ("expire run", "--keep-last"),
        ("expire run --keep-last -1", "-1"),
        ("expire run --keep-every 0", "0"),
        ("expire --keep-last 1", "REF"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(run, store, line, named):
    store.put(2, store.put(1, store.put(0)), ref="run")
    before = snapshot(store)
    status, out, err = run(line)
    assert (status, out, err.count("\n"), named in err, snapshot(store)) == (2, "", 1, True, before)


def test_a_ref_whose_version_is_damaged_is_listed_and_its_earlier_history_can_be_saved(run, store, head):
    older = store.info("run~1").cid
    flip(store, block_key(store.refs["run"]))
    assert ["run", "unreadable"] in [line.split()[:2] for line in run("refs").out.splitlines()]
    assert json.loads(run("rescue --json").out)["heads"] == [str(older)]
    assert [run(line).status for line in ("gc", "drop run", "gc", "verify --deep")] == [3, 0, 0, 0]
    assert store.info(older).step == 3
