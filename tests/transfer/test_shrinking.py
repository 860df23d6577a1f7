"""Drop, expire and gc on a remote. The races run a whole second call before each request of a first one."""

import itertools
import os
import shutil
import threading
import time
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import gradstore
from gradstore import ConflictError, CorruptError, InvalidInputError, NoPayloadError, NotFoundError
from gradstore.blocks.remote import objects
from gradstore.blocks.remote.bucket import Bucket
from gradstore.blocks.remote.objects import Folder
from gradstore.recording import record, restore
from gradstore.transfer import object_store
from gradstore.transfer.connect import connect
from tests.helpers import ROOT, assert_same
from tests.transfer.histories import assert_copy, bulky, grow

WRITES = ("write", "create", "delete")
REQUESTS = ("read", "size", "names", "listing", *WRITES)


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(objects, "sync", lambda path, evict=False: None)
    monkeypatch.setattr(object_store, "SMALL_PUSH_BYTES", 0)  # so that small pushes rely on present blocks too


@pytest.fixture(params=["folder", "s3"])
def remote(request):
    return request.getfixturevalue(request.param)


def change(remote, verb, *arguments, **options):
    with gradstore.open(remote, "r+") as there:
        return getattr(there, verb)(*arguments, **options)


def gc(remote):
    return change(remote, "gc", grace=0)


def data_bytes(remote):
    listing = connect(remote).objects.listing
    return sum(size for folder in ("packs", "index", "expired") for _, size, _ in listing(folder))


def intact_refs(remote):
    """Each ref is checked through a handle of its own, so that another ref's index cannot hide a loss."""
    with gradstore.open(remote, "r") as there:
        refs = dict(there.refs)
    for name in refs:
        with gradstore.open(remote, "r") as there:
            assert there.verify(name).problems == []
    return refs


@contextmanager
def before_request(number, action, methods=REQUESTS):
    """Run `action` before the request with that number, while the caller's other requests wait."""
    counter, results, lock, callers = itertools.count(), [], threading.Lock(), set()

    def watched(method):
        def request(self, *arguments):
            callers.update([self] * (not results))
            if self in callers:
                with lock:
                    if next(counter) == number:
                        results.append(True)
                        action()
            return method(self, *arguments)

        return request

    with pytest.MonkeyPatch.context() as patch:
        for kind, name in itertools.product((Folder, Bucket), methods):
            patch.setattr(kind, name, watched(getattr(kind, name)))
        yield results


def test_a_dropped_ref_is_gone_its_space_is_freed_and_what_a_fork_shares_stays(store, other, rng, remote):
    bulky(store, rng, 6, "old")
    store.set_ref("fork", "old@1")
    bulky(store, rng, 1, "fork")
    store.push(remote, ["old", "fork"])
    before, predicted = data_bytes(remote), change(remote, "drop", "old", dry_run=True)
    assert (predicted.versions, predicted.freed_bytes >> 20) == (4, 4)
    assert change(remote, "drop", "old").dropped == {"old": store.refs["old"]}
    predicted, report = change(remote, "gc", grace=0, dry_run=True), gc(remote)
    assert (predicted.blocks, predicted.freed_bytes) == (report.blocks, pytest.approx(report.freed_bytes, abs=999))
    assert (report.freed_bytes, data_bytes(remote) >> 20) == (pytest.approx(before - data_bytes(remote), abs=999), 3)
    assert gc(remote) == gradstore.GcReport(0, 0, 0)
    assert list(other.pull(remote).refs) == ["fork"]
    assert_copy(other, store, "fork")
    assert store.push(remote, "old").moved_bytes >> 20 == 4
    assert intact_refs(remote) == dict(store.refs)
    change(remote, "drop", "old", "fork")
    gc(remote)
    assert (data_bytes(remote), intact_refs(remote)) == (0, {})


def test_expiry_follows_the_rules_of_a_local_store_and_a_push_undoes_it(store, other, rng, remote, tmp_path):
    grow(store, rng, 9)
    bulky(store, rng, 3)
    store.set_ref("saved", "run@2")
    store.push(remote)
    with gradstore.open(tmp_path / "local") as local:
        local.pull(store.path)
        predicted = change(remote, "expire", "run", keep_every=4, dry_run=True)
        assert predicted == local.expire("run", keep_every=4, dry_run=True)
        assert (predicted.expired, predicted.spared, predicted.spared_for) == (6, 2, ("saved",))
        for ref, options in [("run", {"keep_every": 4}), ("run", {"keep_every": 4}), ("saved", {"keep_last": 1})]:
            assert change(remote, "expire", ref, **options) == local.expire(ref, **options)
        assert gc(remote).freed_bytes >> 20 == 2
        with gradstore.open(remote, "r") as there:
            assert there.restorable("run") == [0, 2, 4, 8, 11]
        other.pull(remote)
        for ref in local.refs:
            assert_copy(other, local, ref)
    store.push(remote, "run")
    gc(remote)
    with gradstore.open(remote, "r") as there:
        assert there.restorable("saved") == [0, 2]
        assert_copy(there, store)


def test_expiry_keeps_the_steps_that_a_restore_replays(store, folder):
    def update(state, gradients, settings):
        return {"weights": {"w": state["weights"]["w"] - gradients["w"]}}

    state = {"weights": {"w": np.zeros(500)}}
    with record(store, "run", state, update, snapshot_every=5) as recorder:
        for step in range(8):
            state = recorder.update(state, {"w": np.arange(500.0) + step})
    store.push(folder)
    report = change(folder, "expire", "run", keep_last=1)
    assert (report.expired, report.replayed, gc(folder).freed_bytes > 0) == (5, 3, True)
    with gradstore.open(folder, "r") as there:
        assert_same(restore(there, "run", update).state["weights"], state["weights"])


def test_a_forced_push_leaves_garbage_and_a_partial_history_survives_gc(store, other, rng, folder):
    grow(store, rng, 20, shape=(8, 8))
    store.push(folder, "run@7")
    bulky(store, rng, 1, "junk")
    store.push(folder, "junk", to="second")
    other.pull(store.path, "run", depth=3)
    other.push(folder, "run", force=True)  # beyond the gap, skip links lead to versions of the first push
    other.push(folder, "run", to="second", force=True)
    assert gc(folder).freed_bytes >> 20 == 1
    assert [change(folder, "expire", ref, keep_last=1).expired for ref in ("run", "second")] == [0, 2]
    gc(folder)
    assert set(intact_refs(folder)) == {"run", "second"}
    store.push(folder, "run")
    with gradstore.open(folder, "r") as there:
        assert_copy(there, store)


def test_grace_spares_young_objects_and_nothing_foreign_is_deleted(store, rng, folder):
    bulky(store, rng, 1)
    store.push(folder)
    change(folder, "drop", "run")
    foreign, unfinished = folder / "packs/notes.txt", folder / f"packs/.gradstore-{'0' * 16}.partial"
    before = data_bytes(folder)
    foreign.touch(), unfinished.touch()
    assert change(folder, "gc") == gradstore.GcReport(0, 0, 0, before)
    for file in folder.rglob("*"):
        os.utime(file, (time.time() - 7200,) * 2)
    assert change(folder, "gc", grace=9000).blocks == 0
    assert (change(folder, "gc").freed_bytes, list((folder / "packs").iterdir())) == (before, [foreign])


def test_a_fence_does_not_make_a_push_upload_again(store, rng, folder):
    bulky(store, rng, 1, "old")
    bulky(store, rng, 2)
    store.push(folder, "old")
    change(folder, "drop", "old")
    for file in folder.rglob("*"):
        os.utime(file, (0, 0))
    reports = []
    pushed = store.push(folder, "run", progress=lambda *_: reports.append(change(folder, "gc")))
    assert ([each.freed_bytes >> 20 for each in reports], pushed.moved_bytes >> 20) == ([1], 2)
    assert intact_refs(folder) == {"run": store.refs["run"]}


def test_an_unfinished_first_push_can_be_collected_and_repeated(store, rng, remote):
    bulky(store, rng, 1)
    with pytest.raises(ZeroDivisionError):
        store.push(remote, progress=lambda *_: 1 / 0)
    assert gc(remote).freed_bytes >> 20 == 1
    store.push(remote)
    assert intact_refs(remote) == dict(store.refs)


def test_an_open_handle_follows_blocks_that_gc_has_moved(store, rng, remote):
    bulky(store, rng, 4)
    store.push(remote)
    with gradstore.open(remote, "r") as there:
        kept, lost, dropped = (there.info(f"run@{step}") for step in (3, 1, 2))
        change(remote, "expire", "run", keep_last=2)
        gc(remote)
        assert_same(there.get(kept), store.get(kept))
        with pytest.raises(NoPayloadError):
            there.get(lost)
        change(remote, "drop", "run")
        gc(remote)
        with pytest.raises(NotFoundError):
            there.get(dropped)


@pytest.mark.parametrize("lost", ["index/*", "log/run/1", "log/run/0"])
def test_gc_deletes_nothing_from_a_damaged_remote(store, rng, folder, lost):
    for _ in range(3):
        grow(store, rng, 1)
        store.push(folder)
    for file in [folder / "refs/run", next(folder.glob(lost))]:
        file.unlink()
    before = data_bytes(folder)
    with pytest.raises(CorruptError, match="gc does not sweep a damaged remote"):
        gc(folder)
    assert data_bytes(folder) == before


@pytest.mark.parametrize("release", ["format-1", "format-2"])
def test_a_released_remote_shrinks(release, folder):
    shutil.copytree(ROOT / "tests/released" / release / "remote", folder)
    dropped, *kept = intact_refs(folder)
    change(folder, "drop", dropped)
    change(folder, "expire", kept[0], keep_last=1)
    assert (gc(folder).freed_bytes > 0, list(intact_refs(folder))) == (True, kept)


def test_only_folders_and_buckets_shrink_and_only_with_mode_r_plus(store, folder, tmp_path):
    store.put(1, ref="run")
    store.push(folder)
    store.export_car("run", tmp_path / "run.car")
    with pytest.raises(InvalidInputError, match="need a store, a folder or a bucket"):
        gc(tmp_path / "run.car")
    with gradstore.open(folder, "r") as there:
        assert there.drop("run", dry_run=True).versions == 1
        with pytest.raises(InvalidInputError, match=r"mode='r\+'"):
            there.drop("run")
    with pytest.raises(NotFoundError, match="no ref or version 'nothing'"):
        change(folder, "drop", "run", "nothing")
    with pytest.raises(NotFoundError, match="there is no store"):
        gradstore.open(tmp_path / "nothing", "r+")
    assert list(intact_refs(folder)) == ["run"]


class Race:
    """Fresh remotes on which a gc has work: the ref "run" shares its pack and its index with a dropped ref."""

    def __init__(self, store, rng, new_remote, tmp_path):
        self.store, self._new_remote, self._tmp_path = store, new_remote, tmp_path
        for _ in range(5):
            store.put(rng.random(300), ref="run")

    def start(self):
        self.remote = self._new_remote()
        self.store.push(self.remote, "run@3", to="old")
        self.store.set_ref("old", "run@3")
        self.store.push(self.remote, "run@1")
        change(self.remote, "drop", "old")
        self.expected = {"run": self.store.info("run@1").cid}

    def start_after_failed_push(self):
        """The only garbage is a pack that the next push of "run" writes again."""
        self.remote, self.expected = self._new_remote(), {"run": self.store.info("run@1").cid}
        self.store.push(self.remote, "run@1")
        with suppress(ZeroDivisionError):
            self.store.push(self.remote, "run", progress=lambda *_: 1 / 0)

    def push(self, to="run"):  # relies on the blocks of the dropped ref, which its index still locates
        self.store.push(self.remote, "run", to=to)
        self.expected[to] = self.store.refs["run"]

    def push_new_ref(self):
        self.push("new")

    def rename(self):  # the new ref would like to share the index of a ref that a gc has not fenced yet
        self.push()
        self.push_new_ref()
        change(self.remote, "drop", "run")
        self.expected.pop("run")

    def push_dropped_ref(self):  # writes the same content that a gc is deleting
        self.store.push(self.remote, "old")
        self.expected["old"] = self.store.refs["old"]

    def gc(self):
        with suppress(ConflictError):
            gc(self.remote)

    def expire(self):
        change(self.remote, "expire", "run", keep_last=1)

    def shrink(self):
        self.expire()
        self.gc()

    def drop(self):
        change(self.remote, "drop", "run")
        self.expected.pop("run")
        self.gc()

    def pull(self):
        with gradstore.open(self._tmp_path / os.urandom(8).hex()) as local:
            local.pull(self.remote, "run")
            assert local.verify().problems == []
            assert_same(local.get("run"), self.store.get("run@1"))

    def run(self, first, second, methods, start=None):
        for number in itertools.count():
            (start or self.start)()
            with before_request(number, second, methods) as has_run, suppress(Killed):
                first()
            if not has_run:
                assert number > 1
                return
            assert intact_refs(self.remote) == self.expected, number
            gc(self.remote)
            assert intact_refs(self.remote) == self.expected, number


@pytest.fixture
def race(store, rng, tmp_path, request, kind):
    numbers, root = itertools.count(), request.getfixturevalue(kind)
    return Race(store, rng, lambda: f"{root}/{next(numbers)}", tmp_path)


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        *(("folder", "gc", second) for second in ("push", "push_dropped_ref", "shrink")),
        *(("folder", first, "shrink") for first in ("push", "push_new_ref", "push_dropped_ref", "pull")),
        ("folder", "push_new_ref", "drop"),
        ("folder", "expire", "push"),
        ("s3", "gc", "push_dropped_ref"),
        ("s3", "push_new_ref", "gc"),
    ],
)
def test_no_order_of_two_calls_loses_data(race, kind, first, second):
    race.run(getattr(race, first), getattr(race, second), REQUESTS if kind == "folder" else WRITES)


@pytest.mark.parametrize("kind", ["folder"])
@pytest.mark.parametrize("second", ["push", "rename"])
def test_garbage_that_a_push_brings_back_into_use_is_spared(race, second):
    race.run(race.gc, getattr(race, second), REQUESTS, race.start_after_failed_push)


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_a_kill_at_any_write_of_expire_or_gc_loses_nothing(race):
    def kill():
        raise Killed

    race.run(race.shrink, kill, WRITES)


@pytest.mark.parametrize("kind", ["folder"])
def test_a_gc_takes_in_steps_that_are_pushed_while_it_copies(race):
    race.start()
    race.store.put(1, "run@1", ref="next")
    with before_request(0, lambda: race.store.push(race.remote, "next", to="run"), WRITES):
        assert gc(race.remote).freed_bytes > 4000
    assert intact_refs(race.remote) == {"run": race.store.refs["next"]}
