"""A history that goes on from format 1 travels whole, and the release that wrote format 1 refuses it clearly."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import gradstore
from tests.helpers import ROOT, assert_same, snapshot

FROZEN = ROOT / "tests/released/format-1"
RELEASE = "1520187"


@pytest.fixture
def old(tmp_path):
    with gradstore.open(shutil.copytree(FROZEN / "store", tmp_path / "old")) as store:
        yield store


def hash_functions(store):
    """The multihash codes of the raw blocks."""
    return {key[-3] for key in snapshot(store) if key.startswith(b"b") and key.endswith(b"\x55\x01")}


def values(store):
    return [value for _, value in store.replay("mixed")]


@pytest.fixture
def mixed(old, rng):
    """One ref, whose last version keeps its parent's tensors and adds one."""
    old.set_ref("mixed", "weights")
    old.put({"new": rng.normal(size=(200, 200))} | old.get("mixed"), ref="mixed")
    old.drop(*(set(old.refs) - {"mixed"}), heads=True)
    expected = values(old)
    old.gc()
    assert hash_functions(old) == {0x12, 0x1E}
    assert_same(values(old), expected)
    return old


def assert_copied(mixed, other):
    assert (other.refs["mixed"], hash_functions(other)) == (mixed.refs["mixed"], {0x12, 0x1E})
    assert_same(values(other), values(mixed))
    assert other.verify(deep=True).ok


def test_both_kinds_of_block_pass_through_a_car_file(mixed, other, tmp_path):
    mixed.export_car("mixed", tmp_path / "mixed.car")
    other.import_car(tmp_path / "mixed.car")
    assert_copied(mixed, other)


def test_both_kinds_of_block_pass_through_a_remote_and_outlive_expiry(mixed, other, remote):
    mixed.push(remote)
    other.pull(remote)
    assert_copied(mixed, other)
    expected = mixed.get("mixed")
    mixed.expire("mixed", keep_last=1)
    mixed.gc()
    mixed.push(remote, to="thinned")
    with gradstore.open(remote, "r") as there:
        assert_same(there.get("thinned"), expected)


@pytest.fixture(scope="module")
def in_old_release(tmp_path_factory):
    """Evaluates expressions with the released code; gives each one's result, or the name of its error."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE, "gradstore"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks commit {RELEASE}")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    program = """
import json, sys, gradstore
assert gradstore.blocks.database.FORMAT == 1
def outcome(expression):
    try:
        return eval(expression)
    except gradstore.GradStoreError as error:
        return type(error).__name__
print(json.dumps(list(map(outcome, sys.argv[1:]))))
"""
    return lambda *calls: json.loads(subprocess.check_output([sys.executable, "-c", program, *calls], cwd=folder))


def test_a_format_1_store_is_upgraded_only_when_a_version_is_added(old, other, in_old_release, tmp_path):
    count = f"len(gradstore.open('{old.path}').refs)"
    before = snapshot(old)
    old.get("weights"), old.verify(deep=True), old.export_car(None, tmp_path / "all.car")
    with pytest.raises(gradstore.InvalidInputError):
        old.put(object())
    assert snapshot(old) == before
    old.gc()
    assert in_old_release(count) == [len(old.refs)]

    old.put(np.arange(3), ref="new")
    assert in_old_release(count) == ["FormatVersionError"]
    pulled = shutil.copytree(FROZEN / "store", tmp_path / "pulled")
    with gradstore.open(pulled) as store:
        store.pull(old.path, "new")
    assert in_old_release(f"len(gradstore.open('{pulled}').refs)") == ["FormatVersionError"]


def test_the_old_release_names_the_format_of_a_new_car_file_and_remote(old, in_old_release, tmp_path, rng):
    remote, car = shutil.copytree(FROZEN / "remote", tmp_path / "remote"), tmp_path / "new.car"
    old.put(rng.normal(size=(200, 200)), ref="thinned")
    old.push(remote, "thinned")
    old.export_car("thinned", car)
    fresh = f"gradstore.open('{tmp_path / 'fresh'}')"
    calls = [f"{fresh}.import_car('{car}')", f"{fresh}.pull('{car}')", f"{fresh}.pull('{remote}', 'thinned')"]
    calls += [f"gradstore.open('{each}', 'r').get('thinned')" for each in (car, remote)]
    calls += [f"gradstore.open('{remote}', 'r').verify()"]
    assert in_old_release(*calls) == ["FormatVersionError"] * len(calls)
