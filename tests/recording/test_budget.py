"""`max_bytes` keeps a store within its room, and deletes only old payloads of its own run."""

import re
import threading
from itertools import pairwise

import numpy as np
import pytest

import gradstore
from gradstore import recording
from gradstore.store import context_of
from tests.recording.descent import Descent, descend

SIZE, BUDGET = 25_000, 4_000_000  # a step takes 85 kB

pytestmark = pytest.mark.usefixtures("no_warnings")


def disk_bytes(store):
    return sum(each.stat().st_size for each in store.path.iterdir())


def check_run(store, run, ref="run"):
    """Returns the restorable steps, after restoring them."""
    assert store.verify(deep=True).ok
    assert [version.step for version in store.log(ref)] == list(range(len(run.states)))[::-1]
    run.assert_restores(store, steps := store.restorable(ref), ref)
    assert steps[-1] == len(run.states) - 1
    return steps


@pytest.mark.parametrize("options", [{}, {"snapshot_every": 1}, {"snapshot_every": 5, "codec": "fingerprint"}])
def test_recent_steps_and_ever_sparser_snapshots_stay_within_the_budget(store, options):
    with (run := Descent(SIZE)).record(store, max_bytes=BUDGET, **options):
        run.train(200)
    assert BUDGET / 2 < disk_bytes(store) <= BUDGET  # the file never shrinks, so this is its peak
    steps = check_run(store, run)
    gaps = [later - step for step, later in pairwise(steps)]
    assert (steps[0], gaps[-4:]) == (0, [5 if "codec" in options else 1] * 4)
    assert gaps[0] >= 16
    assert len(set(gaps)) >= 3
    assert store.gc(dry_run=True).freed_bytes == 0


def test_a_budget_changes_no_history_digest(store):
    for ref, options in {"run": {"max_bytes": BUDGET}, "free": {}}.items():
        with (run := Descent(SIZE)).record(store, ref, **options):
            run.train(50)
    assert store.stats("run").expired > 20
    assert not gradstore.tensorlogic.diverge(store, "free", "run")
    assert recording.audit(store, "run", descend).ok


def test_a_budget_that_is_too_small_is_refused_with_one_that_does(store):
    store.put(np.random.default_rng(0).bytes(500_000), ref="other")
    with pytest.raises(gradstore.InvalidInputError, match="max_bytes=1000 is too small") as refusal:
        Descent(SIZE).record(store, max_bytes=1000)
    assert "run" not in store.refs
    least = int(re.search(r"at least (\d+)", str(refusal.value))[1])
    with (run := Descent(SIZE)).record(store, max_bytes=least):
        run.train(150)
    with run.record(store, max_bytes=least):  # not refused, although fingerprints have taken some of the room
        run.train(10)
    check_run(store, run)
    assert disk_bytes(store) <= least


@pytest.mark.parametrize("wrong", ["2GB", True, -1, float("nan")])
def test_a_budget_must_be_a_number(store, wrong):
    with pytest.raises(gradstore.InvalidInputError, match="max_bytes must be a number of bytes"):
        Descent().record(store, max_bytes=wrong)


def test_other_histories_keep_the_blocks_that_they_share_with_the_run(store):
    """All have the run's own gradients. They are written while it trains, and one is dropped."""
    with (run := Descent(SIZE)).record(store, max_bytes=BUDGET):
        run.train(3, run.recorder.flush)
        kept = {step: store.put({"w": run.noise(step)}, ref=f"other{step}") for step in (1, 2)}
        store.drop("other2")
        run.train(40, run.recorder.flush)
        kept[43] = store.put({"w": run.noise(43)})
        kept[42] = store.put({"w": run.noise(42)}, ["other1", "run@1"], step=1000, ref="merge")
        run.train(60)
    for step, version in kept.items():
        assert (store.info(f"run@{step}").expired, store.get(version)["w"].tobytes()) == (
            True,
            run.noise(step).tobytes(),
        )
    check_run(store, run)


def test_a_branch_keeps_its_steps_until_it_is_expired_itself(store):
    with (run := Descent(SIZE)).record(store, max_bytes=BUDGET, snapshot_every=4):
        run.train(10, run.recorder.flush)
        store.set_ref("best", "run")
        run.train(50, run.recorder.flush)
        assert store.restorable("best") == list(range(11))
        store.expire("best", keep_last=1)
        run.train(50)
    assert {8, 9, 10} <= set(steps := check_run(store, run))
    assert 1 not in steps


def test_a_step_that_is_fetched_again_keeps_its_blocks(store, tmp_path):
    """Steps 1 and 55 have the same gradient."""
    run = Descent(SIZE)
    run.noise = lambda step, noise=run.noise: noise(1 if step == 55 else step)
    with run.record(store, max_bytes=BUDGET):
        run.train(2, run.recorder.flush)
        store.export_car("run", tmp_path / "early.car")
        run.train(55, run.recorder.flush)
        assert store.info("run@1").expired
        store.import_car(tmp_path / "early.car", to="early")
        run.train(50)
    assert store.info("run@55").expired
    run.assert_restores(store, [1, 2], "early")


def test_steps_that_a_rewind_abandons_make_room(store):
    with (run := Descent(SIZE)).record(store, max_bytes=BUDGET):
        run.train(60)
    for _ in range(2):
        del run.states[-3:]
        with run.record(store, max_bytes=BUDGET, start_step=len(run.states) - 1, rewind=True):
            run.train(40)
    check_run(store, run)
    assert [store.info(head).expired for head in store.heads] == [True, True]
    assert disk_bytes(store) <= BUDGET


def test_two_runs_share_one_budget(store):
    def train(ref):
        with gradstore.open(store.path) as handle, runs[ref].record(handle, ref, max_bytes=2 * BUDGET):
            runs[ref].train(100, lambda: (runs[ref].recorder.flush(), turns.wait(60)))

    runs, turns = {"a": Descent(SIZE), "b": Descent(SIZE)}, threading.Barrier(2)  # the same seed, so the same chunks
    runs["b"].noise = lambda step: runs["a"].noise(step + 1000 * (step % 3 > 0))
    threads = [threading.Thread(target=train, args=[ref]) for ref in runs]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    assert all(len(run.states) == 101 and len(check_run(store, run, ref)) > 6 for ref, run in runs.items())
    assert disk_bytes(store) <= 2 * BUDGET


def test_a_store_that_is_larger_than_a_new_budget_shrinks_at_the_start(store):
    with (run := Descent(SIZE)).record(store, snapshot_every=10):
        run.train(80)
    assert disk_bytes(store) > 1.5 * BUDGET
    with run.record(store, max_bytes=BUDGET):
        run.train(1)
    check_run(store, run)
    assert disk_bytes(store) <= BUDGET


def test_chunks_that_a_killed_writer_has_left_are_deleted(store):
    link = gradstore.ipld.link.Link.to_raw(chunk := bytes(1000))
    context_of(store).database.write([(link, chunk)])
    Descent().record(store, max_bytes=BUDGET).close()
    assert not context_of(store).database.has(link)


def test_a_budget_that_cannot_be_kept_warns_once_and_names_the_cause(store):
    run = Descent(SIZE)
    with (
        pytest.warns(UserWarning, match=r"outgrown max_bytes.*\(best\)") as warned,
        run.record(store, max_bytes=BUDGET),
    ):
        run.train(70, lambda: (run.recorder.flush(), len(run.states) % 4 == 1 and store.set_ref("best", "run")))
    assert len(warned) == 1
    check_run(store, run)
