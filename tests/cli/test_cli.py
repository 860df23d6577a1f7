import contextlib
import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gradstore
from gradstore import files
from gradstore.demo import run_demo
from tests.helpers import assert_same, block_key, first_block, flip, gradient


@pytest.fixture
def steps(run, rng):
    values = [{"b": gradient(rng)[0], "w": gradient(rng)} for _ in range(3)]
    for value, name in zip(values, ("0.npz", "1.pt", "2.safetensors"), strict=True):
        files.save(value, name, metadata={"format": "pt"})
    return values


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.mark.parametrize("ref", ["", "--ref run"])
def test_several_files_make_a_chain_and_come_back(run, steps, ref):
    put = run(f"put 0.npz 1.pt 2.safetensors --step 7 -m lr=0.5 -m who=me {ref}")
    cids, log = put.out.split(), strict_json(run("log --json").out)[::-1]
    assert (put.status, put.err) == (0, "")
    assert [(each["cid"], each["parents"], each["step"]) for each in log] == [
        (cids[0], [], 7),
        (cids[1], cids[:1], 8),
        (cids[2], cids[1:2], 9),
    ]
    assert log[0]["meta"] == {"lr": 0.5, "who": "me"}
    assert run("log -n 1").out.splitlines()[1].split()[3:7] == ["lossless", cids[2][-8:], "lr=0.5", "who=me"]
    for cid, step in zip(cids, steps, strict=True):
        assert run(f"get {cid[-8:]} -o out.safetensors") == (0, "", "")
        assert_same(files.load("out.safetensors"), step)
    assert files.metadata("out.safetensors") == {"format": "pt"}
    run(f"get {cids[2]}@8 --name w -o w.npy")
    assert_same(np.load("w.npy"), steps[1]["w"])


def test_a_folder_of_checkpoints_goes_in_with_a_summary_and_comes_out(run, rng, tmp_path):
    for step in (5, 10):
        (folder := tmp_path / "out" / f"checkpoint-{step}").mkdir(parents=True)
        files.save({"w": gradient(rng)}, folder / "model.safetensors")
    (tmp_path / "out" / "\x1b[2J.txt").touch()
    status, out, err = run("put out -r run")
    assert (status, len(out.split())) == (0, 2)
    assert "and not \\x1b[2J.txt" in err
    assert re.search(r"2 new versions: 123.0 kB in, [\d.]+ kB stored \([\d.]+%\)\n$", err)
    assert run("put out -r run")[:2] == (0, "")
    assert "0 new versions: 0 B in, 0 B stored; 2 checkpoints already in the store" in run("put out -r run").err
    assert run("get run@10 -o back/") == (0, "", "")
    assert (tmp_path / "back" / "model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()
    assert run("get run@5 -o back/").status == 2


def test_damage_that_shows_only_while_a_file_is_stored_is_the_fault_of_the_input(run, steps):
    Path("0.npz").write_bytes(Path("0.npz").read_bytes().replace(steps[0]["w"][-1].tobytes(), bytes(640)))
    status, _, err = run("put 0.npz")
    assert (status, "0.npz is a truncated or damaged" in err) == (2, True)


def test_the_current_folder_is_stored_without_the_store_in_it(run, steps):
    assert run("put . -r run").status == run("put . -r run").status == run("get run -o back").status == 0
    assert sorted(os.listdir("back")) == ["0.npz", "1.pt", "2.safetensors"]


def test_get_leaves_out_a_header_that_safetensors_cannot_hold(run):
    with gradstore.open(".gradstore") as store:
        store.put({"w": np.ones(2)}, ref="run", meta={"safetensors": {"name": "\ud800"}})
    assert run("get run -o out.safetensors") == (0, "", "")
    assert files.metadata("out.safetensors") == {}


def test_the_help_lists_every_verb_that_has_a_file(run):
    sources = Path(gradstore.cli.__file__).parent.glob("*.py")
    verbs = [source.stem.removesuffix("_") for source in sources if "@click.command(" in source.read_text()]
    listing = run("--help").out.split("Commands:\n")[1]
    assert sorted(re.findall(r"^  (\w+)", listing, re.MULTILINE)) == sorted(verbs)
    assert "..." not in listing


def test_the_store_is_the_option_then_the_environment_variable_then_the_default(run, steps, monkeypatch):
    run("put 0.npz")
    monkeypatch.setenv("GRADSTORE", "from-env")
    run("put 0.npz")
    run("-s from-flag put 0.npz")
    assert {name for name in os.listdir() if os.path.isdir(name)} == {".gradstore", "from-env", "from-flag"}


def test_show_refs_and_stats_report_what_the_api_does(run, steps):
    run("put 0.npz 1.pt -r run")
    head = run("put 2.safetensors -p run@0 -c raw").out.strip()
    store = gradstore.open(".gradstore", "r")
    tensor, stats = store.info("run").tensors["w"], store.stats()
    shown = strict_json(run("show run --json").out)["tensors"]["w"]
    assert (shown["digest"], shown["norm"], shown["shape"]) == (tensor.digest, tensor.norm, [96, 160])
    rows = [line.split()[:4] for line in run("show run").out.splitlines()]
    assert ["w", "float32", "96x160", f"{tensor.norm:.4g}"] in rows
    assert strict_json(run("refs --json").out) == [
        {"ref": "run", "step": 1, "cid": str(store.refs["run"])},
        {"ref": None, "step": 1, "cid": head},
    ]
    assert run("refs").out.split()[-3:] == ["(unnamed)", "1", head]
    assert strict_json(run("stats --json").out)["runs"]["run"]["stored_bytes"] == stats.runs["run"].stored_bytes
    assert f"(unnamed) {head[-8:]} " in run("stats").out
    assert ["raw", "1", "62.1", "kB", "62.1", "kB", "100.0%"] in [
        line.split() for line in run("stats").out.splitlines()
    ]


def test_verify_exits_1_on_damage_and_get_3(run, steps):
    run("put 0.npz -r run")
    assert run("verify --deep").status == 0
    with gradstore.open(".gradstore") as store:
        flip(store, block_key(first_block(store, "run", "w")))
    status, out, _ = run("verify --json")
    assert (status, strict_json(out)["problems"][-1]["tensor"]) == (1, "w")
    assert run("get run -o x.npz").status == 3
    os.truncate(".gradstore/data.mdb", 9000)
    assert run("verify").status == 1


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("put 0.npz missing.npy", "missing.npy"),
        ("put notes.txt", "notes.txt"),
        ("put cut.npy", "cut.npy"),
        ("put empty", "holds no files"),
        ("put 0.npz -c zip", "'zip'"),
        ("put 0.npz -m lr", "KEY=VALUE"),
        ("put 0.npz -p run", "no store"),
        ("put 0.npz -r a..b", "'a..b'"),
        ("put 0.npz --step -1", "step"),
        ("put 0.npz --step 99999999999999999999", "step"),
        ("-s ~nobody-at-all/x refs", "no store"),
        ("put", "FILE"),
        ("get run", "--output"),
        ("get run -o x.txt", "x.txt"),
        ("get run -o nowhere/x.npz", "folder"),
        ("fetch", "fetch"),
        ("divrge a b", "did you mean 'diverge'"),
        ("common", "no verb"),
        *((verb, "no store") for verb in ("log", "show", "refs", "stats", "verify", "get run -o x.npz")),
        *(
            (verb, "no store")
            for verb in ("diverge a b", "diff a b", "scan", "explain a", "aggregate a b", "report -o x.html")
        ),
    ],
)
def test_a_mistake_gets_one_line_and_creates_no_store(run, steps, tmp_path, line, named):
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "empty").mkdir()
    np.save("cut.npy", np.ones(99))
    os.truncate("cut.npy", 200)
    status, out, err = run(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert named in err
    assert not os.path.exists(".gradstore")


def test_users_text_stays_text_and_json_stays_json(run):
    nasty = "\x1b[2J[bold]\n\u202e\ud800"
    meta = {nasty: nasty, "loss": float("nan"), "raw": b"\xff", "huge": 10**5000}
    with gradstore.open(".gradstore") as store:
        store.put({nasty: np.ones(2), "lr": 0.1}, ref="run", meta=meta)
    for line in ("log", "show", "stats", "get run -o x.npz"):
        _, out, err = run(line)
        assert "\\x1b[2J[bold]\\n\\u202e\\ud800" in out + err
        assert all(text.isprintable() for text in (out + err).split("\n"))
    assert strict_json(run("log --json").out)[0]["meta"] == {
        nasty: nasty,
        "loss": "nan",
        "raw": "ff",
        "huge": hex(10**5000),
    }
    assert "lacks 'lr'" in run("get run -o x.npy").err


def test_the_demo_finds_its_flipped_bit_and_never_touches_an_earlier_run_or_page(run, tmp_path):
    (tmp_path / "demo-2.html").write_text("mine")
    first, second = strict_json(run("demo --json").out), run("demo --steps 2")
    assert (first["exact"], first["verified"], first["ref"]) == (True, True, "demo")
    assert (first["tape"]["exact"], first["tape"]["raw_bytes"] > 1000 * first["tape"]["stored_bytes"]) == (True, True)
    assert first["last_loss"] < first["first_loss"] / 2
    assert first["stored_bytes"] < 0.85 * first["raw_bytes"]
    assert first["found"] == first["flipped"]
    assert (first["found"]["step"], first["found"]["tensor"]) == (25, "fc1.weight")
    assert "At step 25" in (tmp_path / first["report"]).read_text()
    *_, suggested, page = second.out.splitlines()
    assert (second.status, page.split(), (tmp_path / "demo-2.html").read_text()) == (0, ["Open", "demo-3.html"], "mine")
    assert run(suggested.split("gradstore ")[1]).out.startswith("step 2: equal weights gave different gradients")
    assert [(each["ref"], each["step"]) for each in strict_json(run("refs --json").out)] == [
        ("demo", 40),
        ("demo-3", 2),
        ("demo-3-flipped", 2),
        ("demo-flipped", 40),
    ]
    assert run("log").status == 2


@pytest.mark.parametrize("steps", [0, 1.5])
def test_the_demo_refuses_an_invalid_step_count_before_it_writes(store, steps):
    with pytest.raises(gradstore.InvalidInputError, match="steps must be"):
        run_demo(store, steps=steps)
    assert not store.refs


def test_a_terminal_gets_a_progress_bar_and_a_pipe_only_results(steps):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "gradstore", "put", "0.npz", "2.safetensors"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(theirs)
        screen = b""
        with contextlib.suppress(OSError):
            while data := os.read(ours, 4096):
                screen += data
        assert [len(line) for line in process.stdout.read().split()] == [59, 59]
    os.close(ours)
    assert b"Storing" in screen
    assert b"2 new versions" in screen
