"""A store, a CAR file and a remote in format 2 open in every release. Never rewrite the files in format-2."""

import json
import shutil
from pathlib import Path

import pytest

import gradstore
from tests.released.contents import contents, hashed

FROZEN = Path(__file__).with_name("format-2")
EXPECTED = json.loads((FROZEN / "expected.json").read_text())
REFS = {name: EXPECTED[name] for name in ("run", "Lossy/ä", "thinned", "partial")}


@pytest.fixture
def frozen(tmp_path):
    """A copy of the store, since even a reader writes a lock file."""
    with gradstore.open(shutil.copytree(FROZEN / "store", tmp_path / "frozen")) as store:
        yield store


def test_the_store_gives_back_what_was_put(frozen):
    assert b"gradstore 2" in (FROZEN / "store/data.mdb").read_bytes()
    assert contents(frozen) == EXPECTED
    assert frozen.verify(deep=True).problems == []


def test_the_store_can_be_added_to_and_collected(frozen):
    for ref in REFS:
        frozen.put(frozen.get(ref), ref, ref="new")
        assert hashed(frozen.get("new")) == EXPECTED[ref][0]["value"]
        frozen.drop("new")
    assert frozen.gc().versions == len(REFS)
    frozen.compact()
    assert contents(frozen) == EXPECTED


def test_the_car_file_is_read_in_place_and_imported(store):
    with gradstore.open(FROZEN / "everything.car", "r") as car:
        assert contents(car) == EXPECTED
    store.import_car(FROZEN / "everything.car")
    assert contents(store) == EXPECTED
    assert store.verify(deep=True).problems == []


def test_the_remote_is_read_pulled_and_pushed_to(store, tmp_path):
    remote = shutil.copytree(FROZEN / "remote", tmp_path / "remote")
    with gradstore.open(remote, "r") as there:
        assert contents(there) == REFS
    store.pull(remote)
    assert contents(store) == REFS
    store.put(1, ref="thinned")
    assert store.push(remote).versions == 1
