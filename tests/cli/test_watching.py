import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from rich.cells import cell_len

import gradstore
from gradstore.cli.steps import restorable_text
from gradstore.recording import record
from tests.helpers import ROOT, block_key, flip


@pytest.fixture
def run(run, store, monkeypatch):
    monkeypatch.setenv("GRADSTORE", str(store.path))
    return run


@pytest.fixture
def recorded(store):
    state = {"weights": {"w": np.zeros(2)}}

    def update(state, gradients, settings):
        return {"weights": {"w": state["weights"]["w"] - gradients["w"]}}

    with record(store, "run", state, update, snapshot_every=5) as recorder:
        for step in range(1, 24):
            state = recorder.update(state, {"w": np.array([3.0, 4.0]) * step})
            recorder.log(loss=1 / step, lr=0.1)
    store.expire("run", keep_last=2, keep_every=5)


def test_log_shows_step_loss_norm_and_how_each_step_is_kept_in_aligned_columns(run, store, recorded):
    header, *rows = run("log").out.splitlines()
    assert header.split() == ["step", "loss", "grad", "norm", "kept", "cid", "meta"]
    assert [rows[at].split()[:4] for at in (0, 3, 4, 23)] == [
        ["23", "0.04348", "115", "lossless"],
        ["20", "0.05", "100", "snapshot"],
        ["19", "0.05263", "95", "expired"],
        ["0", "-", "-", "snapshot"],
    ]
    assert {row.index("lr=0.1") for row in rows[:-1]} == {header.index("meta")}
    assert store.info(rows[0].split()[4]).step == 23
    assert [each["kept"] for each in json.loads(run("log --json -n 4").out)] == ["lossless"] * 3 + ["snapshot"]


def test_log_names_other_losses_lossy_steps_and_norms_that_are_not_finite(run, store, rng):
    store.put({"w": rng.random(99)}, ref="run", codec="fingerprint", meta={"loss_scale": 8.0, "train_loss": 2.5})
    store.put({"w": rng.random(99)}, ref="run", codec="sign", meta={"train_loss": "n/a"})
    store.put({"w": np.array([1, np.nan])}, ref="run", meta={"train_loss": float("nan")})
    header, nan, lossy, fingerprint = map(str.split, run("log").out.splitlines())
    assert (header[1], nan[1:3]) == ("train_loss", ["nan", "non-finite"])
    assert (lossy[1], lossy[3], lossy[5]) == ("-", "lossy", "train_loss=n/a")
    assert (fingerprint[1], fingerprint[3]) == ("2.5", "fingerprint")


def test_log_fits_the_terminal_and_a_pipe_gets_all_meta(run, store, monkeypatch):
    store.put(1, ref="run", meta={"note": "\N{CJK UNIFIED IDEOGRAPH-6F22}" * 60 + "end"})
    assert run("log").out.endswith("end\n")
    monkeypatch.setenv("COLUMNS", "80")
    row = run("log").out.splitlines()[1]
    assert (cell_len(row), row[-3:]) == (80, "...")


def test_stats_and_show_begin_with_contents_cost_and_restorable_steps(run, recorded):
    total, _, header, row, *_ = run("stats").out.splitlines()
    assert total.startswith("24 versions, 16 of them expired, hold ")
    assert (header.endswith("restorable steps"), row.endswith("23  0-15 every 5, 20-23")) == (True, True)
    assert json.loads(run("stats --json").out)["restorable"] == {"run": [[0, 0], [5, 5], [10, 10], [15, 15], [20, 23]]}
    assert run("show run@7").out.splitlines()[:4] == [
        "step        7",
        "kept        expired: only digests, statistics and meta remain",
        "value       1 tensor, 16 B, no longer stored; norm 35",
        "restorable  no; steps up to here: 0, 5",
    ]
    assert json.loads(run("show --json").out)["restorable"] is True


def test_show_says_when_it_has_looked_at_recent_steps_only(run, recorded, monkeypatch):
    monkeypatch.setattr("gradstore.cli.show.RECENT_VERSIONS", 2)
    assert "yes; steps up to here: 22-23 (from step 22 on; `stats` lists all)" in run("show").out


def test_damage_hides_no_intact_step(run, store):
    for value in ({"w": np.ones(2)}, {f"w{number}": np.ones(2) for number in range(99)}, {"w": np.ones(2)}):
        store.put(value, ref="run")
    flip(store, block_key(store.info("run@1")._node.value.stored_list("summary").links()[0]))
    flip(store, block_key(store.info("run@0").cid))
    status, out, _ = run("log")
    assert (status, [row.split()[3] for row in out.splitlines()[1:]]) == (3, ["lossless", "damaged"])
    assert "restorable  unknown, because block " in run("show").out


@pytest.mark.parametrize(
    ("steps", "text"),
    [
        ([], "none"),
        ([0, 10, 20], "0, 10, 20"),
        ([0, 400, 500, 600, 700, 750, 751], "0, 400-700 every 100, 750-751"),
        ([2**power for power in range(2, 12)], "4, ..., 256, 512, 1024, 2048"),
    ],
)
def test_many_steps_are_named_briefly(store, steps, text):
    assert restorable_text(store.info(store.put(1)), steps) == text


@pytest.mark.parametrize("ending", ["Ctrl-C", "closed pipe"])
def test_follow_prints_each_new_step_until_it_is_ended(store, ending):
    for _ in range(3):
        store.put(np.ones(4), ref="run")
    code = "import signal, gradstore.cli; signal.signal(2, signal.default_int_handler); gradstore.cli.main()"
    flags = ["--json"] * (ending == "Ctrl-C")
    command = [sys.executable, "-c", code, "-s", store.path, "log", "--follow", "-n", "1", *flags]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            first = [process.stdout.readline() for _ in range(1 if flags else 2)][-1]
            store.put(np.ones(9), ref="run", meta={"loss": 0.5})
            second = process.stdout.readline()
            if flags:
                rows = [(each["step"], each["statistics"]["norm"]) for each in map(json.loads, (first, second))]
                assert rows == [(2, 2), (3, 3)]
                os.kill(process.pid, signal.SIGINT)
            else:
                assert [first.split()[:3], second.split()[:3]] == [["2", "-", "2"], ["3", "0.5", "3"]]
                process.stdout.close()
                store.put(1, ref="run")
            assert (process.wait(120), process.stderr.read()) == (0, "")
        finally:
            process.kill()


def test_follow_misses_no_step_goes_on_after_a_rewind_and_ends_when_the_ref_is_dropped(store):
    store.put(0, ref="run")
    versions = store.follow("run", interval=0)
    for value in (1, 2, 3):
        store.put(value, ref="run")
    assert [next(versions).step for _ in range(3)] == [1, 2, 3]
    store.set_ref("run", "run@1")
    other = store.put(-2, ref="run")
    with pytest.warns(UserWarning, match="run was moved"):
        assert next(versions).cid == other
    store.drop("run")
    with pytest.raises(gradstore.NotFoundError, match="has been dropped"):
        next(versions)


@pytest.mark.parametrize(("line", "named"), [("log run@0 -f", "only a ref"), ("log -f --csv", "use --json")])
def test_follow_refuses_what_it_cannot_do(run, store, line, named):
    store.put(1, ref="run")
    status, out, err = run(line)
    assert (status, out, named in err) == (2, "", True)
