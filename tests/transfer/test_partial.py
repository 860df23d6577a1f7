"""Histories of which the older versions are knowingly left out."""

import io
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gradstore
from gradstore import CorruptError, InvalidInputError, NotFoundError
from gradstore import report as reports
from gradstore import tensorlogic as tl
from gradstore.history.version_records import OUTLINES
from gradstore.retention import gc
from gradstore.transfer.object_store import ObjectStoreRemote
from tests.helpers import assert_same, block_key, overwrite
from tests.transfer.histories import assert_copy, exported, grow


@pytest.fixture
def values(store, other, rng):
    """`store` has 40 steps, and `other` the last 5."""
    values = grow(store, rng, 40)
    other.import_car(io.BytesIO(exported(store, depth=5)))
    return values


def outlines(store):
    return store._database.records(OUTLINES.versions)


def test_one_version_takes_just_its_bases_and_says_that_it_is_partial(store, other, rng):
    values = grow(store, rng, 60)
    data = exported(store, "run@50", depth=1)
    assert len(data) < len(exported(store)) / 3
    other.import_car(io.BytesIO(data))
    assert store.info("run@50").tensors["moving"].delta
    assert_same(other.get("run"), values[50])
    assert [(each.step, each.boundary) for each in other.log("run")] == [(50, True)]
    report = other.verify(deep=True)
    assert (report.ok, report.versions, report.boundary) == (True, 1, (other.refs["run"],))
    assert (other.gc().blocks, store.verify().boundary) == (0, ())


def test_revisions_end_at_the_boundary(other, values):
    assert other.info("run~4").step == other.info("run@35").step == 35
    for revision in ("run~5", "run@34", "run@31", "run@0"):
        with pytest.raises(NotFoundError, match="partial"):
            other.info(revision)


def test_the_analyses_cover_what_is_there(store, other, values, tmp_path):
    assert (
        list(tl.table(other, "run")["step"]) == [version.step for version, _ in other.replay("run")] == [*range(35, 40)]
    )
    assert_same(np.asarray(tl.history(other, "run", "moving")), np.stack([each["moving"] for each in values[35:]]))
    assert {finding.step for finding in tl.scan(other, "run")} <= set(range(35, 40))
    assert tl.explain(other, "run").blocks == tl.explain(store, "run").blocks
    assert other.stats().total.versions == 5
    reports.write(other, "run", path=tmp_path / "run.html")
    with pytest.raises(InvalidInputError, match="partial"):
        other.recompress("run", "copy")


def test_diverge_works_on_a_partial_history_and_warns_at_its_boundary(store, other, values):
    assert tl.diverge(other, "run", "run", other=store) is None
    for name, fork in (("late", 36), ("early", 10)):
        store.set_ref(name, f"run@{fork}")
        for value in values[fork + 1 :]:
            store.put({"moving": -value["moving"]}, ref=name)
    with warnings.catch_warnings(action="error"):
        assert tl.diverge(other, "run", "late", other=store).step == 37
    with pytest.warns(UserWarning, match="run is partial, so the runs may have diverged earlier"):
        assert tl.diverge(other, "run", "early", other=store).step == 35


def test_new_versions_are_those_that_the_whole_history_would_get(store, other, values):
    for step in range(40, 130):
        assert other.put(step, ref="run") == store.put(step, ref="run")
    assert other.verify(deep=True).ok
    other.pull(store.path, "run")
    assert_copy(other, store)
    assert outlines(other) == []


def test_retention_works_and_clears_the_boundary_with_its_history(other, values):
    assert other.expire("run", keep_last=5).expired == 0
    assert other.expire("run", keep_last=2).expired == 3
    other.gc()
    assert other.verify(deep=True).ok
    assert other.drop("run", dry_run=True).versions == 5
    other.drop("run")
    assert (other.gc().versions, outlines(other)) == (5, [])


def test_a_lost_version_is_damage_even_in_a_partial_history(other, values):
    overwrite(other, block_key(other.info("run@37").cid), None)
    assert not other.verify().ok
    with pytest.raises(CorruptError, match="missing"):
        list(other.log("run"))


def test_a_partial_history_can_be_transferred_and_completed(store, other, values, remote, tmp_path):
    other.push(remote, "run")
    other.put(1, ref="run")
    other.push(remote, "run")
    with gradstore.open(tmp_path / "third") as third:
        third.pull(remote, "run")
        assert_copy(third, other)
        with gradstore.open(remote, "r") as there:
            assert_copy(there, other)
        store.pull(remote, "run")
        assert store.push(remote, "run").versions == 35
        third.pull(remote, "run")
        assert_copy(third, store)


def test_a_merge_may_leave_out_some_parents(store, other, rng, tmp_path):
    grow(store, rng, 9, "a"), grow(store, rng, 20, "b")
    store.put(0, ["a", "b"], ref="merged")
    other.pull(store.path, "a")
    other.pull(store.path, "merged", depth=1)
    assert [each.boundary for each in other.log("merged")] == [True] + [False] * 9
    reports.write(other, "merged", path=tmp_path / "merged.html")
    other.gc()
    assert other.verify(deep=True).boundary == (store.refs["merged"],)


def test_a_pull_across_a_gap_keeps_the_older_part(store, other, rng):
    grow(store, rng, 40)
    other.pull(store.path, "run@20")
    other.pull(store.path, "run", depth=2)
    other.gc()
    assert [each.step for each in other.log("run")] == [39, 38]
    assert other.heads == [store.info("run@20").cid]
    other.pull(store.path, "run")
    assert other.heads == []
    assert_copy(other, store)


def test_any_mix_of_pieces_drops_and_gcs_agrees_with_a_plain_model(store, tmp_path_factory):
    cids = [store.put(step, ref="run") for step in range(48)]
    piece = st.tuples(st.integers(0, 47), st.integers(1, 12), st.booleans())

    @settings(max_examples=25)
    @given(st.lists(piece, min_size=1, max_size=5))
    def check(pieces):
        with gradstore.open(tmp_path_factory.mktemp("pieces")) as other:
            kept, seen = {}, set()
            for number, (step, depth, is_dropped) in enumerate(pieces):
                other.import_car(io.BytesIO(exported(store, f"run@{step}", depth=depth)), to=f"piece{number}")
                seen.update(steps := range(max(step - depth + 1, 0), step + 1))
                if is_dropped:
                    other.drop(f"piece{number}")
                else:
                    kept[f"piece{number}"] = steps
                other.gc()
            assert other.verify(deep=True).problems == []
            for name, steps in kept.items():
                line = [each.step for each in other.log(name)][::-1]
                assert set(steps) <= set(line) <= seen
                assert line == list(tl.table(other, name)["step"]) == list(range(line[0], steps[-1] + 1))
                assert [other.get(f"{name}@{step}") for step in line] == line
            for name, steps in kept.items():
                for step in range(steps[-1] + 1, 48)[:8]:
                    assert other.put(step, ref=name) == cids[step]
            other.gc()
            assert other.verify().problems == []

    check()


def test_gc_frees_a_dropped_older_part_though_skip_links_lead_into_it(store, other, rng):
    grow(store, rng, 40)
    other.pull(store.path, "run@33")
    other.pull(store.path, "run", depth=2)
    assert other.drop(heads=True, dry_run=True).versions == 34
    other.drop(heads=True)
    assert other.gc(dry_run=True).versions == other.gc().versions == 34
    assert (other.gc().blocks, other.verify(deep=True).problems, other.rescue().heads) == (0, [], ())
    assert [other.put(step, ref="run") for step in range(30)] == [store.put(step, ref="run") for step in range(30)]


def test_a_gc_that_is_stopped_at_any_point_leaves_the_versions_above_a_gap_whole(store, tmp_path, monkeypatch):
    cids = [store.put(step, ref="run") for step in range(12)]
    monkeypatch.setattr(gc, "BYTES_AT_ONCE", 0)
    for last in range(1, 8):
        with gradstore.open(tmp_path / f"stopped{last}") as other:
            other.pull(store.path, "run@3")
            other.pull(store.path, "run", depth=4)
            other.drop("run", heads=True)
            with pytest.raises(ZeroDivisionError):
                other.gc(progress=lambda done, _, last=last: 1 / (last - done))
            assert set(other.rescue().heads) <= set(cids)
            assert other.verify().problems == []


def test_a_ref_that_is_ahead_stays_though_its_history_is_partial(store, other, values):
    older = store.info("run@20").cid
    report = other.pull(store.path, "run@20", depth=1)
    assert (report.refs, report.heads, other.heads) == (dict(store.refs), (older,), [older])
    assert other.pull(store.path, "run@34").heads == ()
    assert other.heads == []
    assert_copy(other, store)


def test_a_partial_store_hides_nothing_that_the_remote_has(store, other, rng, remote):
    grow(store, rng, 9)
    store.put(0, "run@3", ref="side")
    store.push(remote, "run")
    for name in ("run", "side"):
        other.pull(store.path, name, depth=1)
    other.put(1, ["run", "side"], ref="run")
    other.push(remote, "run")
    with gradstore.open(remote, "r") as there:
        assert (len(list(there.log("run"))), there.verify().boundary) == (10, ())


def test_a_new_ref_may_share_the_index_of_a_related_partial_history(store, other, rng, folder, tmp_path):
    grow(store, rng, 9)
    other.pull(store.path, "run", depth=3)
    other.push(folder, "run")
    with gradstore.open(tmp_path / "third") as third:
        third.pull(store.path, "run", depth=1)
        third.put(1, "run", ref="side")
        third.push(folder, "side")
        third.pull(folder, "side", to="copy")
        assert third.verify(deep=True).problems == []


def test_a_remote_is_not_asked_for_what_other_histories_leave_out(store, other, values, folder, monkeypatch):
    cids = {store.put(step, ref="unrelated") for step in range(3)}
    store.push(folder, "unrelated~1")
    other.pull(folder)
    store.push(folder, "unrelated")
    asked, read_block = [], ObjectStoreRemote.read_block
    monkeypatch.setattr(
        ObjectStoreRemote, "read_block", lambda self, link: asked.append(link) or read_block(self, link)
    )
    other.pull(folder)
    assert cids.intersection(link.cid() for link in asked)
    assert not set(asked).intersection(outlines(other))
