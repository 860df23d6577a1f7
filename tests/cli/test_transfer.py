import json
import subprocess
import sys

import numpy as np
import pytest

import gradstore
from tests.helpers import ROOT, block_key, first_block, flip


@pytest.fixture
def here(tmp_path):
    with gradstore.open(tmp_path / ".gradstore") as store:
        for step in range(6):
            store.put(np.arange(100.0) + step, ref="run")
        yield store


def test_export_and_import_go_through_files(run, here):
    assert "exported 4 versions" in run("export run@3 -o first.car").out
    assert json.loads(run("export run --since run@3 -o rest.car --json").out)["versions"] == 2
    assert run("-s copy import rest.car").status == 2
    assert run("-s copy import first.car").status == 0
    assert f"run is at {here.refs['run']}\nimported 2 versions" in run("-s copy import rest.car").out
    assert run("-s copy import rest.car").out.endswith("up to date\n")
    assert run("diverge run run --other first.car").status == 0


@pytest.mark.parametrize("output", ["-", "/dev/stdout"])
def test_export_pipes_into_import(here, tmp_path, output):
    command = [sys.executable, "-m", "gradstore", "-s"]
    with subprocess.Popen([*command, here.path, "export", "-o", output], stdout=subprocess.PIPE, cwd=ROOT) as export:
        subprocess.run([*command, tmp_path / "copy", "import"], stdin=export.stdout, cwd=ROOT, check=True)
    with gradstore.open(tmp_path / "copy", "r") as copy:
        assert (export.returncode, dict(copy.refs)) == (0, dict(here.refs))


def test_a_bad_file_gets_one_line_and_a_missing_one_creates_no_store(run, here, tmp_path):
    run("export -o run.car")
    (tmp_path / "cut.car").write_bytes((tmp_path / "run.car").read_bytes()[:-9])
    (tmp_path / "notes.txt").write_text("some notes\n")
    assert [run(f"-s copy import {name}").status for name in ("cut.car", "notes.txt")] == [3, 2]
    assert run("-s copy import cut.car").err.startswith("gradstore: cut.car is cut short")
    assert (run("-s none import nothing.car").status, (tmp_path / "none").exists()) == (2, False)


def test_log_show_and_verify_say_that_a_history_is_partial(run, here):
    run("push remote")
    assert "pulled 2 versions" in run("-s copy pull remote run --depth 2").out
    assert ["partial history" in line for line in run("-s copy log").out.splitlines()] == [False, False, True]
    assert [each["boundary"] for each in json.loads(run("-s copy log --json -n 4").out)] == [False, True]
    assert "partial" in run("-s copy show run~1").out
    status, out, _ = run("-s copy verify --deep")
    assert (status, out.startswith("partial history"), "problems: none" in out) == (0, True, True)
    assert json.loads(run("-s copy verify --json").out)["boundary"] == [str(here.info("run~1").cid)]


def test_a_remote_serves_as_the_store_of_the_verbs_that_read(run, here, tmp_path):
    assert json.loads(run("push remote run --json").out)["refs"] == {"run": str(here.refs["run"])}
    url = (tmp_path / "remote").as_uri()
    for verb in ("log", "show", "refs", "verify", "scan run", "explain run"):
        assert run(f"-s {url} {verb}") == run(verb)
    for verb in ("compact", "rescue", "pull remote"):
        assert run(f"-s {url} {verb}").status == 2


def test_drop_expire_and_gc_shrink_a_remote(run, here, tmp_path):
    run("push remote run")
    run("push remote run --to old")
    assert "`gradstore -s remote gc` frees the space\n" in run("-s remote drop old").out
    assert run("-s remote expire run --keep-last 1").out.startswith("expired ")
    assert run("-s remote gc").out.endswith("written too recently; --grace 0 frees that too\n")
    assert json.loads(run("-s remote gc --grace 0 --json").out)["freed_bytes"] > 0
    assert run("-s remote gc --grace 0") == (0, "there is nothing to free\n", "")
    assert run("-s remote verify --deep").status == 0
    for line, named in [
        ("gc --grace 60", "grace is for remotes"),
        ("-s remote gc --grace nan", "seconds"),
        ("-s remote drop old", "no ref or version 'old'"),
        ("-s remote expire run~0 --keep-last 1", "name the ref 'run'"),
    ]:
        status, _, err = run(line)
        assert (status, named in err) == (2, True)


def test_push_names_a_conflict_and_pull_repairs(run, here):
    run("push remote")
    assert run("push remote run~1").status == 2
    flip(here, block_key(first_block(here, "run")))
    assert run("verify").status == 1
    assert run("pull remote --repair").out.startswith("repaired 1 block")
    assert run("verify").status == 0
    assert run("pull remote --repair --force").status == 2
