import pytest

import gradstore
from gradstore import InvalidInputError, NotFoundError
from tests.helpers import assert_same, block_key, cold, gradient, overwrite, snapshot


def test_a_dropped_ref_stays_readable_until_a_gc_and_shared_history_stays_after(store, rng):
    values = [gradient(rng) for _ in range(4)]
    cids = [store.put(value, ref="run") for value in values]
    store.set_ref("early", "run@1")
    assert store.drop("run") == gradstore.DropReport({"run": cids[3]})
    assert (list(store.refs), store.heads) == (["early"], [])
    assert_same(store.get(cids[3]), values[3])
    assert store.gc().versions == 2
    for cid in cids[2:]:
        with pytest.raises(NotFoundError, match="no version"):
            store.get(cid)
    assert_same([value for _, value in cold(store).replay("early")], values[:2])


def test_heads_are_dropped_by_cid_by_cid_suffix_or_all_at_once(store):
    a, b, c, d = (store.put(n) for n in range(4))
    named = store.put(4, ref="run")
    assert store.drop(a, str(b)[-8:]).dropped == {str(a): a, str(b): b}
    assert set(store.drop(heads=True).dropped.values()) == {c, d}
    assert (store.drop(heads=True).dropped, dict(store.refs)) == ({}, {"run": named})


def test_a_dry_run_changes_nothing_and_tells_what_this_drop_alone_frees(store, rng):
    for ref in ("earlier", "a", "a", "b"):
        store.put(gradient(rng), ref=ref)
    store.drop("earlier")
    before = snapshot(store)
    report, garbage = cold(store).drop("a", dry_run=True), cold(store).gc(dry_run=True)
    assert (snapshot(store), report.versions) == (before, 2)
    store.drop("a")
    assert store.gc().freed_bytes == garbage.freed_bytes + report.freed_bytes


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        ((), InvalidInputError, "name a ref"),
        (("run", "rnu"), NotFoundError, "did you mean 'run'"),
        (("run~1",), InvalidInputError, "run~1 is neither; `refs`"),
        (("run~0",), InvalidInputError, "name the ref 'run'"),
        ((3,), InvalidInputError, "a revision is"),
    ],
)
def test_a_wrong_name_drops_nothing(store, names, error, message):
    store.put(1, store.put(0), ref="run")
    with pytest.raises(error, match=message):
        store.drop(*names)
    assert list(store.refs) == ["run"]


def test_a_read_only_handle_changes_nothing(store):
    store.put(1, store.put(0), ref="run")
    reader = cold(store)
    calls = lambda: reader.drop("run"), lambda: reader.expire("run", keep_last=9), reader.gc, reader.compact
    for call in (*calls, reader.rescue):
        with pytest.raises(InvalidInputError, match="mode='r'"):
            call()


def test_a_history_that_has_lost_its_versions_can_be_dropped_and_then_gc_works_again(store):
    store.put(1, ref="kept")
    head, lost = store.put(2), store.put(3, ref="lost")
    for cid in (head, lost):
        overwrite(store, block_key(cid), None)
    assert list(store.drop("lost", head, dry_run=True).dropped) == ["lost", str(head)]
    store.drop("lost", head)
    store.gc()
    assert store.verify().ok


def test_a_walk_of_a_history_that_gc_deletes_reports_the_drop_and_not_damage(store, rng):
    for _ in range(3):
        store.put({str(n): gradient(rng)[0] for n in range(20)}, ref="run")
    log, replay = store.log("run"), store.replay("run")
    version, _ = next(log), next(replay)
    store.drop("run")
    store.gc()
    for late in (lambda: next(log), lambda: version.tensors, lambda: list(replay)):
        with pytest.raises(NotFoundError, match="has been dropped"):
            late()
