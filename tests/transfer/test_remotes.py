"""What holds for every kind of remote: a folder, a real MinIO and a real Kubo."""

import errno
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest

import gradstore
from gradstore import ConflictError, CorruptError, InvalidInputError, NoPayloadError, NotFoundError
from gradstore import report as reports
from gradstore import tensorlogic as tl
from gradstore.blocks.lmdb import locks
from gradstore.blocks.remote.reflog import RefLog
from gradstore.transfer import push as pushing
from tests.helpers import assert_same, block_key, first_block, flip, overwrite, snapshot
from tests.transfer.histories import assert_copy, bulky, grow


def test_only_what_is_new_travels_either_way(store, other, rng, remote):
    grow(store, rng, 12)
    told = []
    pushed = store.push(remote, "run", progress=lambda *done: told.append(done))
    pulled = other.pull(remote, "run")
    assert (pushed.versions, pushed.refs, told[-1][0]) == (12, dict(store.refs), told[-1][1])
    assert (pulled.versions, pulled.refs, pulled.moved_bytes) == (12, pushed.refs, pushed.moved_bytes)
    assert (store.push(remote, "run").blocks, other.pull(remote, "run").blocks) == (0, 0)
    grow(store, rng, 1)
    for report in (store.push(remote, "run"), other.pull(remote, "run")):
        assert report.versions == 1
        assert 0 < report.moved_bytes < pushed.moved_bytes / 5
    assert_copy(other, store)


def test_refs_of_any_name_travel_all_at_once_or_by_pattern(store, other, remote):
    names = ["run", "run/rank0", "run/rank1", "Run", "läuft%20#+=3d", "長" * 85, "長" * 84 + "x"]
    for number, name in enumerate(names):
        store.put(number, ref=name)
    unnamed = store.put("unnamed")
    store.push(remote)
    assert list(other.pull(remote, "run/*").refs) == ["run/rank0", "run/rank1"]
    other.pull(remote)
    assert dict(other.refs) == dict(store.refs)
    with pytest.raises(InvalidInputError, match="name it with `to`"):
        store.push(remote, unnamed)
    store.push(remote, unnamed, to="named")
    assert other.pull(remote, "named", to="mine").refs == {"mine": unnamed}
    with pytest.raises(NotFoundError, match="did you mean"):
        other.pull(remote, "runn")


def test_a_branch_and_a_merge_do_not_send_their_history_again(store, other, rng, remote):
    bulky(store, rng, 3)
    store.push(remote, "run")
    store.put(1, "run~1", ref="branch")
    assert store.push(remote, "branch").moved_bytes < 1e5
    store.put(2, ["run", "branch"], ref="run")
    assert store.push(remote, "run").moved_bytes < 1e5
    other.pull(remote, "run")
    assert_copy(other, store)


def test_a_diverged_ref_is_a_conflict_unless_forced(store, other, rng, remote):
    grow(store, rng, 3)
    store.push(remote, "run")
    other.pull(remote, "run")
    first, second = store.put(1, ref="run"), other.put(2, ref="run")
    store.push(remote, "run")
    for call in (other.push, other.pull):
        with pytest.raises(ConflictError, match="`force`"):
            call(remote, "run")
    with pytest.raises(ConflictError):
        store.push(remote, "run~1")
    other.push(remote, "run", force=True)
    store.pull(remote, "run", force=True)
    assert (store.refs["run"], store.heads) == (second, [first])
    assert_copy(store, other)


def test_of_eight_racing_pushes_from_one_parent_exactly_one_wins(store, other, rng, remote, monkeypatch):
    grow(store, rng, 2)
    store.push(remote, "run")
    tips = [store.put(rng.random(100), "run") for _ in range(8)]
    swap, together = RefLog.swap, Barrier(8, timeout=120)
    monkeypatch.setattr(RefLog, "swap", lambda *arguments: together.wait() is not None and swap(*arguments))
    with ThreadPoolExecutor(8) as threads:
        errors = [push.exception() for push in [threads.submit(store.push, remote, tip, to="run") for tip in tips]]
    assert sorted(type(error).__name__ for error in errors) == ["ConflictError"] * 7 + ["NoneType"]
    assert other.pull(remote, "run").refs == {"run": tips[errors.index(None)]}
    assert other.verify(deep=True).ok


def test_a_remote_keeps_what_expires_here_and_a_pull_with_depth_brings_it_back(store, other, rng, remote):
    values = grow(store, rng, 6)
    store.push(remote, "run")
    values += grow(store, rng, 6)
    store.expire("run", keep_last=2)
    store.gc()
    store.push(remote, "run")
    other.pull(remote, "run")
    assert [each.step for each in other.log("run") if each.expired] == [9, 8, 7, 6]
    assert other.verify(deep=True).ok
    assert store.pull(remote, "run").versions == 0
    assert store.pull(remote, "run@4", depth=1).refs == {"run": store.refs["run"]}
    store.gc()
    assert_same(store.get("run@4"), values[4])
    with gradstore.open(remote, "r") as there, pytest.raises(NoPayloadError, match="expired"):
        there.get("run@7")


def test_a_base_whose_version_travelled_expired_is_sent_when_it_is_needed(store, other, rng, remote):
    grow(store, rng, 6)
    other.pull(store.path, "run@3")
    other.expire("run", keep_last=0)
    other.push(remote, "run")
    store.push(remote, "run")
    with gradstore.open(remote, "r") as there:
        assert there.verify("run", deep=True).problems == []
        assert_same(there.get("run@4"), store.get("run@4"))


def test_a_remote_is_read_in_place_like_a_store(store, rng, remote, tmp_path):
    grow(store, rng, 9)
    store.push(remote, "run")
    with gradstore.open(remote, "r") as there:
        assert_copy(there, store)
        assert there.stats().total == store.stats().total
        assert tl.explain(there, "run") == tl.explain(store, "run")
        assert tl.scan(there, "run") == tl.scan(store, "run")
        reports.write(there, "run", path=tmp_path / "run.html")
        newer = store.put(1, ref="run")
        store.push(remote, "run")
        assert there.refs["run"] == newer
        with pickle.loads(pickle.dumps(there)) as copy:
            assert copy.get(newer) == 1
        for call in (lambda: there.put(1), there.gc, lambda: there.drop("run"), lambda: there.pull(store.path)):
            with pytest.raises(InvalidInputError, match="can only be read in place"):
                call()
    with pytest.raises(InvalidInputError, match="closed"):
        there.get("run")
    with pytest.raises(InvalidInputError, match="mode='r'"):
        gradstore.open(remote)


@pytest.mark.parametrize("source", ["folder", "s3", "ipfs", "car", "store"])
def test_repair_replaces_every_kind_of_block(store, other, rng, source, request, tmp_path):
    grow(store, rng, 8)
    if source == "car":
        store.export_car("run", address := tmp_path / "run.car")
    else:
        store.push(address := other.path if source == "store" else request.getfixturevalue(source), "run")
    sound = snapshot(store)
    keys = [key for key in sound if key.startswith(b"b")]
    for number, key in enumerate(keys):
        flip(store, key) if number % 2 else overwrite(store, key, None)
    assert store.pull(address, repair=True).blocks == len(keys)
    assert snapshot(store) == sound
    assert store.pull(address, "run", repair=True).blocks == 0


def test_repair_replaces_what_it_can_and_names_what_it_cannot(store, rng, folder):
    grow(store, rng, 3)
    store.push(folder, "run")
    grow(store, rng, 1)
    old, new = (first_block(store, revision, "moving") for revision in ("run@1", "run"))
    flip(store, block_key(old)), flip(store, block_key(new))
    with pytest.raises(CorruptError, match=f"1 block repaired, but .* no intact copy of 1 more, such as {new}"):
        store.pull(folder, repair=True)
    assert store.verify("run~1", deep=True).ok
    with pytest.raises(CorruptError, match="damaged"):
        store.push(folder, "run")
    with gradstore.open(folder, "r") as there:
        assert there.info("run").step == 2


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("ftp://127.0.0.1/runs", "names no remote"),
        ("http://127.0.0.1:1", r"write ipfs\+http://127.0.0.1:1"),
        ("s3://", "names no remote"),
        ("ipfs+http://127.0.0.1:port", "malformed"),
        ("ipfs+http://127.0.0.1:1/nonsense", "is not a CID"),
        ("file://relative/path", "three slashes"),
        ("file://[", "three slashes"),
        ("file://localhost/proc/runs#2", "escaped"),
        ("ipfs+http://127.0.0.1:1#part", "no credentials or options"),
        ("run.car", "`export` writes CAR files"),
        (Path("s3://runs/x"), "a Path drops one"),
        (Path("ipfs://"), "a Path drops one"),
        ("me@cluster:runs", "a folder on this machine"),
        ("cluster:~/runs", "a folder on this machine"),
        ("", "a path or a URL"),
        (5, "a path or a URL"),
    ],
)
def test_a_wrong_address_is_refused(store, address, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store.put(1, ref="run")
    with pytest.raises(InvalidInputError, match=words):
        store.push(address, "run")


def test_a_folder_may_have_a_colon_in_its_name(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store.put(1, ref="run")
    for name in ("run-12:30", "lr:0.1/runs", "run@12:30", tmp_path / "s3:/runs"):
        assert store.push(name).versions == 1


def test_a_folder_of_other_things_is_no_remote(store, tmp_path):
    store.put(1, ref="run")
    (tmp_path / "log").mkdir()
    with pytest.raises(InvalidInputError, match="is not a remote and is not empty"):
        store.push(tmp_path, "run")
    with pytest.raises(NotFoundError, match="there is no remote"):
        store.pull(tmp_path / "nothing")
    store.push((tmp_path / "with space").as_uri(), "run")
    assert store.pull(tmp_path / "with space").refs == dict(store.refs)


@pytest.mark.parametrize("files", [["packs/sounds.zip"], ["packs/.keep", "train.py"]])
def test_a_subfolder_named_packs_does_not_make_a_remote(store, folder, files):
    store.put(1, ref="run")
    (folder / "packs").mkdir(parents=True)
    for name in files:
        (folder / name).touch()
    with pytest.raises(InvalidInputError, match="is not a remote and is not empty"):
        store.push(folder)
    with pytest.raises(InvalidInputError, match="is not a store and is not empty"):
        gradstore.open(folder)


@pytest.mark.parametrize("files", [["packs/.partial"], [f"packs/{'0' * 32}.car", "README"]])
def test_a_first_push_that_was_cut_short_has_made_a_remote(store, other, folder, files):
    store.put(1, ref="run")
    (folder / "packs").mkdir(parents=True)
    for name in files:
        (folder / name).touch()
    assert store.push(folder).refs == other.pull(folder).refs == dict(store.refs)


@pytest.mark.parametrize("new_steps", [0, 1])
def test_a_push_brings_the_payloads_that_an_earlier_one_lacked(store, other, rng, remote, new_steps):
    grow(store, rng, 6)
    other.pull(store.path)
    other.expire("run", keep_last=1)
    other.push(remote)
    grow(store, rng, new_steps)
    assert store.push(remote).versions == 5 + new_steps
    assert other.push(remote, "run", to="copy").versions == 6
    assert store.push(remote).versions == 0
    with gradstore.open(remote, "r") as there:
        for version in store.log("run"):
            assert_same(there.get(f"run@{version.step}"), store.get(version))


def test_a_forced_push_takes_no_payload_from_the_versions_that_stay(store, other, rng, remote):
    values = grow(store, rng, 6)
    store.push(remote)
    other.pull(store.path, "run@3")
    other.put(1, ref="run")
    other.expire("run", keep_last=1)
    other.push(remote, force=True)
    with gradstore.open(remote, "r") as there:
        assert_same(there.get("run@2"), values[2])


def test_a_ref_whose_copy_is_missing_is_still_listed(store, other, remote, monkeypatch):
    for name in ("run", "長" * 85):
        store.put(name, ref=name)
    with monkeypatch.context() as patch:
        patch.setattr(RefLog, "publish", lambda *_: None)
        store.push(remote)
    assert other.pull(remote).refs == dict(store.refs)


def test_many_new_branches_send_their_trunk_once_and_are_not_all_compared(store, rng, folder, monkeypatch):
    bulky(store, rng, 1, ref="a")
    for number in range(40):
        store.put(number, "a" if number == 0 else "b0", ref=f"b{number}")
    compared, shared_length = [], pushing.shared_length
    monkeypatch.setattr(pushing, "shared_length", lambda *each: compared.append(each) or shared_length(*each))
    monkeypatch.setattr(pushing, "COMPARISONS", 1)
    assert store.push(folder).moved_bytes < 1.5 * 2**20
    assert len(compared) <= 40 * pushing.FEWEST_COMPARISONS


def test_a_repair_keeps_gc_out(store, rng, folder):
    grow(store, rng, 2)
    store.push(folder)
    with open(store.path / "data.mdb", "rb") as file:
        was_free = []
        store.pull(folder, repair=True, progress=lambda *_: was_free.append(locks.take_lock(file.fileno(), wait=False)))
    assert set(was_free) == {False}


def test_a_file_system_without_hard_links_is_named(store, folder, monkeypatch):
    def link(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))  # as on exFAT

    store.put(1, ref="run")
    monkeypatch.setattr(os, "link", link)
    with pytest.raises(InvalidInputError, match="makes no hard links"):
        store.push(folder)


def test_progress_that_cannot_be_called_is_refused_before_anything_is_sent(store, folder):
    store.put(1, ref="run")
    with pytest.raises(InvalidInputError, match="progress must be a function"):
        store.push(folder, progress=True)
    assert not folder.exists()
