"""gc beside writers, with each race played out step by step; and gc on damage."""

import mmap
import os
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gradstore
from gradstore import Attachment, ConflictError, CorruptError, FormatVersionError, NotFoundError
from gradstore.blocks.lmdb import batch, leases
from gradstore.history import lists, payload
from gradstore.ipld.link import Link
from gradstore.retention import gc
from gradstore.tensorlogic import put
from tests.helpers import (
    assert_same,
    block_key,
    cold,
    entry_of,
    first_block,
    flip,
    gradient,
    overwrite,
    snapshot,
    trajectory,
)


def blocks(store):
    return {key for key in snapshot(store) if key.startswith(b"b")}


@pytest.fixture
def one_by_one(monkeypatch):
    monkeypatch.setattr(gc, "BYTES_AT_ONCE", 1)


@pytest.fixture
def before_commit(monkeypatch):
    """Functions to call, one before each time that a put tries to commit."""
    calls, commit = [], put.commit_version

    def hooked(*arguments):
        if calls:
            calls.pop(0)()
        return commit(*arguments)

    monkeypatch.setattr(put, "commit_version", hooked)
    return calls


def test_gc_deletes_nothing_that_was_not_dropped_and_all_that_was(store, rng, monkeypatch):
    monkeypatch.setattr(lists, "PAGE_BYTES", 300)
    monkeypatch.setattr(payload, "INLINE_CHUNKS_BYTES", 50)
    empty = snapshot(store).keys()
    for weights in trajectory(rng, 3, (600, 600)):
        store.put({"w": weights, "text": "x" * 999, "rows": list(weights[:30])}, ref="run", attachments={"a": weights})
    store.put(1)
    store.set_ref("run", "run~1")
    assert store.gc() == gradstore.GcReport(0, 0, 0)
    store.expire("run", keep_last=0)
    store.drop("run", heads=True)
    assert store.gc().versions == 4
    assert snapshot(store).keys() == empty


def test_the_room_that_gc_makes_is_used_again(store, rng):
    sizes = []
    for _ in range(6):
        store.put(gradient(rng, (1000, 1000)), ref="run", codec="raw")
        store.drop("run")
        store.gc()
        sizes.append(store.stats().disk_bytes)
    assert sizes[-1] < 2.2 * sizes[0]


def test_a_base_outlives_the_run_that_it_came_from(store, rng):
    first, second = trajectory(rng, 2)
    store.put(0, ref="old", attachments={"w": first})
    store.put(1, ref="new", attachments={"w": Attachment(second, against="old")})
    assert store.info("new").attachments["w"].tensors[""].delta
    store.drop("old")
    assert store.gc().versions == 1
    assert_same(cold(store).get("new", attachment="w"), second)


def test_gc_works_on_versions_with_an_unknown_codec(store, rng, monkeypatch):
    store.put(gradient(rng), ref="run", codec="sign")
    monkeypatch.delitem(gradstore.codecs.registry._KINDS, "sign")
    assert store.gc().blocks == 0


@pytest.mark.parametrize("reuse", ["unchanged", "base", "against"])
def test_a_put_starts_over_if_a_gc_takes_what_it_reuses(store, rng, before_commit, reuse):
    first, second = trajectory(rng, 2, (300, 300))
    store.put(first, ref="run", attachments={"w": first})
    value = first if reuse == "unchanged" else second
    if reuse == "against":
        before_commit.append(lambda: (store.drop("run"), store.gc()))
        cid = store.put(0, attachments={"w": Attachment(value, against="run")})
    else:
        before_commit.append(lambda: (store.expire("run", keep_last=0), store.gc()))
        cid = store.put(value, ref="run")
    assert_same(cold(store).get(cid, attachment="w" if reuse == "against" else None), value)
    assert store.verify(deep=True).ok


def test_a_put_whose_early_blocks_are_swept_starts_over_and_then_holds_a_lease(store, rng, before_commit):
    value, freed = gradient(rng, (1800, 1800)), []
    before_commit += [lambda: freed.append(store.gc().blocks)] * 3
    assert_same(cold(store).get(store.put(value)), value)
    assert [bool(count) for count in freed] == [True, False]


def test_a_long_put_keeps_its_blocks_from_a_gc_and_a_failed_one_does_not(store, rng, before_commit, monkeypatch):
    monkeypatch.setattr(batch, "UNLEASED_BYTES", 0)
    value = gradient(rng, (1800, 1800))

    def fail():
        assert store.gc().blocks == store.gc(dry_run=True).blocks == 0 < len(blocks(store))
        raise KeyboardInterrupt

    before_commit.append(fail)
    with pytest.raises(KeyboardInterrupt):
        store.put(value)
    assert store.gc().blocks
    assert (blocks(store), sorted(os.listdir(store.path))) == (set(), ["data.mdb", "lock.mdb"])


def test_a_gc_that_lists_blocks_in_the_middle_of_their_commit_heeds_their_lease(store, rng, monkeypatch):
    """LMDB writes its file's header, and only then tells readers of the transaction, through its lock file."""
    monkeypatch.setattr(batch, "UNLEASED_BYTES", 0)
    monkeypatch.setattr(lists, "PAGE_BYTES", 300)
    value, freed = {str(number): gradient(rng, (20, 20)) for number in range(30)}, []
    commit, start = put.commit_version, gc._Collector.__init__

    def commit_after_a_gc(writer, *arguments):
        def start_during_the_commit(collector, database):
            writer.flush()
            number = database.transact(lambda txn: txn.id())
            at = lock_table.find(struct.pack("Q", number), 8)
            struct.pack_into("Q", lock_table, at, number - 1)
            start(collector, database)
            struct.pack_into("Q", lock_table, at, number)

        monkeypatch.setattr(put, "commit_version", commit)
        monkeypatch.setattr(gc._Collector, "__init__", start_during_the_commit)
        freed.append(store.gc().blocks)
        return commit(writer, *arguments)

    monkeypatch.setattr(put, "commit_version", commit_after_a_gc)
    with open(store.path / "lock.mdb", "r+b") as file, mmap.mmap(file.fileno(), 0) as lock_table:
        cid = store.put(value)
    assert_same(cold(store).get(cid), value)
    assert store.verify(deep=True).ok
    assert freed == [0]


def test_a_lease_that_a_gc_finds_before_it_is_locked_still_holds(store, monkeypatch):
    take_lock, lease, link = leases.take_lock, leases.Lease(store.path), Link.to_raw(b"block")

    def after_a_gc(descriptor, wait):
        monkeypatch.setattr(leases, "take_lock", take_lock)
        store.gc()
        return take_lock(descriptor, wait)

    monkeypatch.setattr(leases, "take_lock", after_a_gc)
    lease.add([link])
    assert leases.leased(store.path) == {link}
    lease.end()


def test_a_put_onto_a_history_that_is_swept_meanwhile(store, before_commit):
    for explicit in (True, False):
        for n in range(3):
            last = store.put(n, ref="run")
        before_commit.append(lambda: (store.drop("run"), store.gc()))
        if explicit:
            with pytest.raises(NotFoundError):
                store.put(9, last)
        else:
            assert store.info(store.put(9, ref="run")).parents == ()
        assert store.verify().ok


@pytest.mark.parametrize("way", ["same value", "parent", "set_ref", "put and drop", "expired"])
def test_at_every_moment_of_a_sweep_garbage_can_be_brought_back_whole_or_not_at_all(tmp_path, rng, one_by_one, way):
    values, revived = trajectory(rng, 3, (200, 200)), 0
    for moment in range(1, 10):
        store = gradstore.open(tmp_path / str(moment))
        cids = [store.put(value, ref="run") for value in values]
        store.put(0, [store.put(1), "run"], ref="run")  # its later parent is higher than itself
        store.expire("run", keep_last=0) if way == "expired" else store.drop("run")

        def meddle(done, total, store=store, moment=moment, cids=cids):
            if done != moment:
                return
            if way == "set_ref":
                store.set_ref("back", cids[1])
            elif way == "parent":
                store.put(values[2], cids[1], ref="back")
            else:
                assert [store.put(value, ref="back") for value in values[:2]] == cids[:2]
            if way == "put and drop":
                store.drop("back")

        try:
            store.gc(progress=meddle)
        except NotFoundError:
            assert "back" not in store.refs
        if way == "put and drop" and block_key(cids[1]) in blocks(store):
            store.set_ref("back", cids[1])
        if "back" in store.refs:
            assert_same([value for _, value in cold(store).replay("back", stop=2)], values[:2])
            revived += 1
        assert store.verify(deep=True).ok
    assert revived


def test_a_gc_that_is_stopped_at_any_moment_leaves_every_version_whole(store, rng, one_by_one):
    cids = [store.put(value, ref="run") for value in trajectory(rng, 4)]
    cids += [side := store.put(1), store.put(0, [side, "run"], ref="run")]
    store.drop("run")

    def stop(done, total):
        raise KeyboardInterrupt

    while blocks(store):
        with pytest.raises(KeyboardInterrupt):
            store.gc(progress=stop)
        here = [cid for cid in cids if block_key(cid) in blocks(store)]
        assert all(store.verify(cid, deep=True).ok for cid in here)
    store.put(1, ref="run")
    assert not any(key.startswith(b"moved:") for key in snapshot(store))


def test_one_gc_waits_for_another_and_stops_if_one_does_not(store, one_by_one, monkeypatch):
    for n in range(3):
        store.drop(store.put(n))
    with ThreadPoolExecutor(1) as pool:
        others = []
        assert store.gc(progress=lambda done, total: others.append(pool.submit(store.gc))).versions == 3
        assert [other.result().versions for other in others] == [0, 0, 0]
    for n in range(3):
        store.drop(store.put(n))
    monkeypatch.setattr(gradstore.blocks.lmdb.locks, "POSIX", False)
    with pytest.raises(ConflictError, match="another one"):
        store.gc(progress=lambda done, total: store.gc())


def separator(store):
    """Raise a key in a branch page, so that a cursor still passes the heads below it but a search misses them."""
    store.compact()
    store.close()
    data = bytearray((store.path / "data.mdb").read_bytes())
    page = next(
        at for at in range(0, len(data), 4096) if data[at : at + 12] == (at // 4096 + (1 << 80)).to_bytes(12, "little")
    )
    data[data.index(b"head:bafyrei", page, page + 4096) + 12] |= 0x80
    (store.path / "data.mdb").write_bytes(data)


DAMAGES = {
    "a version": lambda store: flip(store, block_key(store.info("run~1").cid)),
    "a lost version": lambda store: overwrite(store, block_key(store.info("run~1").cid), None),
    "a base": lambda store: flip(store, block_key(entry_of(store, "run", "w").base)),
    "a schema": lambda store: flip(store, block_key(store.info("run")._node.value.links()[0])),
    "a ref": lambda store: flip(store, b"ref:run", 9),
    "a hidden ref": lambda store: overwrite(store, b"ref:run", None),
    "a hidden head": lambda store: overwrite(store, f"head:{store.heads[0]}".encode(), None),
    "an old copy of a ref": lambda store: (
        old := snapshot(store)[b"ref:run"],
        store.put(1, ref="run"),
        overwrite(store, b"ref:run", old),
    ),
    "the tally": lambda store: overwrite(store, b"state", None),
    "a page": separator,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_gc_sweeps_nothing_in_a_damaged_store(store, rng, damage):
    for weights in trajectory(rng, 3):
        store.put({"w": weights, "rows": list(weights[:20])}, ref="run")
    for n in range(60 if damage == "a page" else 1):
        store.put(n)
    store.drop(store.put(gradient(rng)))
    store.info("run")  # what is cached must not stand in for what is stored
    DAMAGES[damage](store)
    with gradstore.open(store.path) if damage == "a page" else store as opened:
        before = blocks(opened)
        for dry_run in (True, False):
            with pytest.raises(CorruptError, match="does not sweep a damaged store"):
                opened.gc(dry_run=dry_run)
        assert blocks(opened) == before
        assert not opened.verify().ok


def test_a_damaged_chunk_or_damaged_garbage_does_not_stop_gc(store, rng):
    store.put(gradient(rng), ref="run")
    junk = store.put(gradient(rng))
    store.drop(junk)
    flip(store, block_key(first_block(store, "run")))
    flip(store, block_key(junk))
    assert store.gc().blocks == 2


def test_records_of_a_newer_release_stop_gc(store):
    store._database.change(lambda view: view.txn_records.put(b"pin:x", b""))
    with pytest.raises(FormatVersionError, match=r"pin:.*upgrade"):
        store.gc()


def test_nothing_expires_while_a_ref_is_hidden(store):
    for n in range(3):
        store.put(np.full(2, n), ref="run")
    store.set_ref("tag", "run@0")
    overwrite(store, b"ref:tag", None)
    with pytest.raises(CorruptError, match="do not add up"):
        store.expire("run", keep_last=1)


@pytest.mark.parametrize("damage", ["a ref", "a hidden ref", "the tally"])
def test_rescue_keeps_every_version_and_lets_gc_work_again(store, damage):
    tip, dropped = store.put(2, store.put(1), ref="run"), store.put(3)
    store.put(4, ref="other")
    store.drop(dropped)
    DAMAGES[damage](store)
    report = store.rescue()
    assert report.removed == (("ref:run",) if damage == "a ref" else ())
    assert set(report.heads) == set(store.heads) == {dropped} | (set() if damage == "the tally" else {tip})
    assert (store.gc().blocks, store.verify().problems, store.verify().versions) == (0, [], 4)
    assert store.rescue() == gradstore.RescueReport((), ())
