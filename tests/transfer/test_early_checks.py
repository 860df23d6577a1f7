"""A transfer that cannot succeed is refused before it moves or scans any data."""

import errno
import io
import os

import pytest

import gradstore
from gradstore import CorruptError, FormatVersionError, InvalidInputError, LimitError, NotFoundError, StorageError
from gradstore.blocks.lmdb.batch import node_block
from gradstore.blocks.remote.objects import Folder
from gradstore.blocks.remote.reflog import RefLog
from gradstore.ipld.link import Link
from gradstore.transfer import export_car, manifest, pull, push
from tests.transfer.histories import bulky, exported, joined, sections


def never(*_, **__):
    pytest.fail("the work has begun")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"to": "x" * 256}, "longer than 255 bytes"),
        ({"to": "a b"}, "cannot name a ref"),
        ({"revisions": ["a", "b"], "to": "c"}, "only one history"),
        ({"revisions": ["a", "b@"]}, "not a revision"),
        ({"revisions": ["a", 5]}, "a revision is"),
        ({"revisions": []}, "empty"),
    ],
)
def test_push_and_pull_check_their_arguments_before_connecting(store, folder, monkeypatch, options, words):
    store.put(1, ref="a"), store.put(2, ref="b")
    for module, call in ((push, store.push), (pull, store.pull)):
        monkeypatch.setattr(module, "connect", never)
        with pytest.raises(InvalidInputError, match=words):
            call(folder, **{"revisions": "a", **options})


def test_a_push_to_a_store_resolves_every_revision_before_it_copies_any(store, other):
    store.put(1, ref="a")
    with pytest.raises(NotFoundError):
        store.push(other.path, ["a", "missing"])
    assert not other.refs


def test_an_export_checks_its_file_and_its_manifest_before_walking_any_history(store, tmp_path, monkeypatch):
    store.put(1, ref="x" * 200)
    monkeypatch.setattr(export_car, "select", never)
    with pytest.raises(StorageError, match="cannot write"):
        store.export_car(None, tmp_path / "no" / "run.car")
    with pytest.raises(InvalidInputError, match="a store's own files"):
        store.export_car(None, store.path / "data.mdb")
    monkeypatch.setattr(manifest, "MAX_BLOCK_BYTES", 200)
    with pytest.raises(LimitError, match="do not fit in one block"):
        store.export_car(None, tmp_path / "run.car")
    assert os.listdir(tmp_path) == ["store"]


TIP = Link.to_node(b"a version")
OVERSIZED = {"manifest": 2, "refs": {f"{number:0200}": TIP for number in range(5000)}}


@pytest.mark.parametrize(
    ("root", "to", "error", "words"),
    [
        ({"manifest": 3, "refs": {}}, None, FormatVersionError, "upgrade"),
        ({"manifest": 2, "refs": {"x" * 256: TIP}}, None, CorruptError, "longer than 255 bytes"),
        ({"manifest": 2, "refs": {"a": TIP}, "heads": [TIP], "expired": {"pages": []}}, "c", InvalidInputError, "only"),
        ({"manifest": 2, "refs": {"a": TIP}, "requires": [TIP]}, None, NotFoundError, "only what is new since"),
        (OVERSIZED, None, CorruptError, "longer than the limit"),
    ],
)
def test_an_import_checks_the_manifest_before_reading_on(store, other, rng, root, to, error, words):
    bulky(store, rng, 1)
    link, data = node_block(root)
    stream = io.BytesIO(joined([link], [(link, data), *sections(exported(store))[1]]))
    with pytest.raises(error, match=words):
        other.import_car(stream, to=to)
    assert stream.tell() == len(joined([link], [(link, data)]))


def test_an_oversized_manifest_is_refused_in_place_too(store, tmp_path):
    root = node_block(OVERSIZED)
    (path := tmp_path / "huge.car").write_bytes(joined([root[0]], [root]))
    for call in (store.pull, lambda path: gradstore.open(path, "r")):
        with pytest.raises(CorruptError, match="longer than the limit"):
            call(path)


def test_a_remote_ref_that_declares_an_oversized_index_is_damaged(store, other, folder):
    store.put(1, ref="run")
    store.push(folder)
    old = (log := RefLog(Folder(folder))).read("run")
    log.swap("run", old, old.value | {"index": [[old.value["index"][0][0], 1 << 62]]})
    with pytest.raises(CorruptError, match="declares more than"):
        other.pull(folder)


def test_a_folder_without_hard_links_is_refused_before_any_pack_is_written(store, rng, folder, monkeypatch):
    def link(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    bulky(store, rng, 1)
    monkeypatch.setattr(os, "link", link)
    with pytest.raises(InvalidInputError, match="makes no hard links"):
        store.push(folder)
    assert [path for path in folder.rglob("*") if path.is_file()] == []
