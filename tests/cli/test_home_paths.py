"""Every path that a user gives may start with `~`, which a shell does not expand in `--option=~/x`."""

import os
from pathlib import Path

import numpy as np
import pytest

import gradstore
from gradstore import files, report
from tests.helpers import assert_same

VALUE = {"w": np.arange(6, dtype=np.float32)}


@pytest.fixture(autouse=True)
def home(run, tmp_path, monkeypatch):
    (folder := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(folder))
    return folder


@pytest.mark.parametrize("path_type", [str, Path])
@pytest.mark.parametrize("suffix", ["safetensors", "npy", "npz", "pt"])
def test_tensor_files_are_saved_and_loaded_in_the_home_folder(store, home, path_type, suffix):
    path = path_type(f"~/w.{suffix}")
    files.save(VALUE, path, metadata={"a": "b"})
    assert os.listdir(home) == [f"w.{suffix}"]
    assert store.put(files.load(path)) == store.put(VALUE["w"] if suffix == "npy" else VALUE)
    assert files.metadata(path) == ({"a": "b"} if suffix == "safetensors" else {})


def test_a_folder_that_is_really_named_tilde_is_reached_with_a_dot(store, home):
    os.mkdir("~")
    files.save(VALUE, "./~/w.npz")
    report.write(store, store.put(VALUE), path="./~/run.html")
    assert_same(files.load("./~/w.npz"), VALUE)
    assert (sorted(os.listdir("~")), os.listdir(home)) == (["run.html", "w.npz"], [])


def test_every_path_of_the_command_is_expanded(run, home, monkeypatch):
    files.save(VALUE, home / "in.npz")
    monkeypatch.setenv("GRADSTORE", "~/runs")
    for line in (
        "put ~/in.npz -r run",
        "compare ~/in.npz -c raw",
        "get run --output=~/get.npz",
        "gather run --output=~/gather.npz",
        "export --output=~/run.car",
        "push ~/remote",
        "--store=~/imported import ~/run.car",
        "--store=~/pulled pull ~/remote",
        "--store=~/run.car log",
        "diff run run --other=~/imported",
        "diverge run run --other=~/pulled",
        "report run run --other=~/remote --output=~/run.html",
        "--store=~/demo demo --steps 1",
        "--store=~/demo restore demo@0 --output=~/restore.npz",
    ):
        assert run(line)[::2] == (0, ""), line
    assert sorted(os.listdir()) == ["demo.html", "home"]
    assert {"get.npz", "gather.npz", "restore.npz", "run.car", "run.html", "remote"} < set(os.listdir(home))
    with gradstore.open(home / "imported", "r") as imported:
        assert_same(imported.get("run"), VALUE)
