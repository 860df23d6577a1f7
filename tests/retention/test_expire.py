import numpy as np
import pytest

import gradstore
from gradstore import ConflictError, CorruptError, InvalidInputError, NoPayloadError
from gradstore.retention import expire
from gradstore.tensorlogic import get
from tests.helpers import assert_same, block_key, cold, first_block, gradient, overwrite, snapshot, trajectory


@pytest.fixture
def steps(store, rng):
    frozen = gradient(rng, (200, 200))
    values = [{"w": each, "g": gradient(rng, (200, 200)), "frozen": frozen} for each in trajectory(rng, 10, (200, 200))]
    for step, value in enumerate(values):
        store.put(value, ref="run", meta={"loss": step}, attachments={"note": f"step {step}", "g": value["g"][0]})
    return values


def kept(store, revision="run"):
    return sorted(version.step for version in store.log(revision) if not version.expired)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"keep_last": 3}, [7, 8, 9]),
        ({"keep_every": 4}, [0, 4, 8, 9]),
        ({"keep_last": np.int64(2), "keep_every": 5}, [0, 5, 8, 9]),
        ({"keep_last": 0}, []),
        ({"keep_last": 10}, list(range(10))),
    ],
)
def test_kept_versions_decode_although_their_bases_expired_and_expired_ones_raise(store, steps, options, expected):
    assert store.info("run").tensors["w"].delta
    assert store.expire("run", **options).expired == 10 - len(expected)
    for _ in ("before a gc", "after"):
        assert kept(store) == expected
        for step, value in enumerate(steps):
            if step in expected:
                assert_same(cold(store).get(f"run@{step}"), value)
            else:
                with pytest.raises(NoPayloadError, match=f"run@{step} has expired"):
                    store.get(f"run@{step}")
        report = store.verify(deep=True)
        assert (report.problems, report.versions, report.expired) == ([], 10, 10 - len(expected))
        store.gc()
    assert store.expire("run", **options).expired == 0


def test_everything_but_the_arrays_survives_expiry(store, steps):
    before = [(each.cid, each.meta, each.history_digest, dict(each.tensors)) for each in store.log("run")]
    store.expire("run", keep_every=4)
    store.gc()
    assert [(each.cid, each.meta, each.history_digest, dict(each.tensors)) for each in cold(store).log("run")] == before
    assert store.get("run@6", attachment="note") == "step 6"
    with pytest.raises(NoPayloadError, match="nearest earlier version with a payload is at step 4"):
        store.get("run@6", attachment="g")
    with pytest.raises(NoPayloadError, match="run@1 has expired"):
        list(store.replay("run"))
    assert_same([value for _, value in store.replay("run", start=8)], steps[8:])


def test_a_dry_run_and_stats_tell_the_bytes_that_gc_frees_and_leaves(store, steps):
    before = snapshot(store)
    promised = cold(store).expire("run", keep_last=2, dry_run=True)
    assert (snapshot(store), promised.expired) == (before, 8)
    store.expire("run", keep_last=2)
    assert store.gc().freed_bytes == promised.freed_bytes > 8 * 100_000
    stats, left = store.stats(), sum(len(data) for key, data in snapshot(store).items() if key.startswith(b"b"))
    assert (stats.expired, stats.total.versions, stats.total.stored_bytes) == (8, 10, left)
    assert stats.tensors["w"].stored_bytes > sum(each.tensors["w"].stored_bytes for each in store.log("run")) * 0.99


def test_verify_tells_missing_from_expired(store, steps):
    block = first_block(store, "run@9", "g")
    store.expire("run", keep_last=1)
    store.gc()
    overwrite(store, block_key(block), None)
    assert [(each.step, each.tensor, each.block) for each in store.verify().problems] == [(9, "g", block.cid())]
    with pytest.raises(CorruptError, match="missing"):
        cold(store).get("run")


def test_shared_history_expires_only_after_every_ref_and_head_is_expired(store, steps):
    store.set_ref("best", "run@5")
    head = store.put(0, "run@1")
    report = store.expire("run", keep_last=1)
    assert (report.expired, report.spared, "best" in report.spared_for) == (3, 6, True)
    assert store.expire("best", keep_last=1) == gradstore.ExpireReport(3, 2, (str(head),), 0)
    assert kept(store) == [0, 1, 5, 9]
    store.expire(head, keep_last=1)
    assert kept(store) == [5, 9]


def test_a_copy_of_a_ref_or_a_ref_that_was_moved_back_needs_its_whole_history(store, steps):
    store.set_ref("copy", "run")
    assert store.expire("run", keep_last=1).expired == 0
    store.set_ref("run", "run@4")
    assert store.expire("copy", keep_last=1).expired == 4
    assert kept(store, "copy") == [0, 1, 2, 3, 4, 9]


def test_what_was_merged_expires_with_the_version_that_merged_it(store):
    sides = []
    for step in range(4):
        sides.append(store.put(np.full(3, step), meta={"side": True}))
        store.put(np.ones(3), [store.refs["run"], sides[-1]] if step else sides[-1], ref="run")
    store.expire("run", keep_last=2)
    assert [store.info(side).expired for side in sides] == [True, True, False, False]


@pytest.mark.parametrize("options", [{}, {"codec": "topk:ratio=0.1", "feedback": "ef21"}])
def test_a_put_uses_no_expired_base_whether_or_not_a_gc_has_run(store, steps, options):
    store.expire("run", keep_last=0)
    attachments = {"g": gradstore.Attachment(steps[3]["g"][0], against="run@3")}
    early = store.put(steps[9], "run", attachments=attachments, **options)
    value = store.get(early)
    store.drop(early)
    store.gc()
    assert store.put(steps[9], "run", attachments=attachments, **options) == early
    assert_same(cold(store).get(early), value)
    assert store.verify(deep=True).ok


def test_putting_an_expired_version_again_brings_it_back(store, rng):
    first = store.put(value := gradient(rng), ref="run")
    store.put(gradient(rng), ref="run")
    store.expire("run", keep_last=1)
    store.gc()
    assert store.put(value) == first
    store.gc()
    assert_same(cold(store).get(first), value)


def test_a_get_that_races_with_expire_and_gc_reports_expiry_and_not_damage(store, steps, monkeypatch):
    run = get.Decoder.run

    def overtaken(*arguments):
        store.expire("run", keep_last=1)
        store.gc()
        return run(*arguments)

    monkeypatch.setattr(get.Decoder, "run", overtaken)
    with pytest.raises(NoPayloadError, match="has expired"):
        store.get("run@2")


def test_verify_beside_expiry_and_gc_finds_nothing(store, steps):
    store.put(steps[0]["g"] + 1, "run", ref="other")

    def meddle(done, total):
        if done == 2:
            store.drop("other")
            store.expire("run", keep_last=1)
            store.gc()

    assert store.verify(deep=True, progress=meddle).problems == []


def test_refs_that_move_during_an_expire_are_heeded(store, steps, monkeypatch):
    monkeypatch.setattr(expire, "VERSIONS_AT_ONCE", 2)
    change, moves = store._database.change, []

    def meddling(work):
        if moves:
            moves.pop()()
        return change(work)

    monkeypatch.setattr(store._database, "change", meddling)
    moves += [lambda: other.set_ref("tag", "run@3"), lambda: other.put(1, ref="run")]
    with gradstore.open(store.path) as other:
        assert store.expire("run", keep_last=1) == gradstore.ExpireReport(7, 2, ("tag",), 0)
        assert kept(store) == [2, 3, 9, 10]
        moves.append(lambda: other.set_ref("run", "run@9"))
        with pytest.raises(ConflictError, match="run was moved"):
            store.expire("run", keep_last=1)
    assert kept(store) == [2, 3, 9]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("run", {}, "say what to keep"),
        ("run", {"keep_last": -1}, "keep_last must be"),
        ("run", {"keep_last": "3"}, "keep_last must be"),
        ("run", {"keep_last": False}, "keep_last must be"),
        ("run", {"keep_every": 0}, "keep_every must be"),
        ("run", {"keep_every": 2**64}, "keep_every must be"),
        ("run~1", {"keep_last": 1}, "run~1 is neither"),
    ],
)
def test_a_wrong_call_expires_nothing(store, name, options, message):
    store.put(np.ones(2), store.put(np.ones(2)), ref="run")
    with pytest.raises(InvalidInputError, match=message):
        store.expire(name, **options)
    assert kept(store) == [0, 1]


def test_the_kept_steps_of_a_recorded_run_can_be_restored_and_it_can_be_resumed(store):
    import torch

    from gradstore.torch import record, restore

    def setup():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8))
        return model, torch.optim.Adam(model.parameters())

    def train(model, optimizer, count):
        with record(store, "run", model, optimizer, snapshot_every=10) as recorder:
            for _ in range(count):
                optimizer.zero_grad()
                model(torch.randn(4, 8)).sin().sum().backward()
                optimizer.step()
                states[recorder.step] = {name: each.clone() for name, each in model.state_dict().items()}

    states = {}
    train(*setup(), 35)
    store.expire("run", keep_last=2, keep_every=13)
    store.gc()
    assert kept(store) == [0, *range(10, 14), *range(20, 27), *range(30, 36)]
    for step in (13, 26, 34, 35):
        model, optimizer = setup()
        assert restore(store, f"run@{step}", model, optimizer).exact
        assert all(torch.equal(each, states[step][name]) for name, each in model.state_dict().items())
    with pytest.raises(NoPayloadError, match="expired"):
        restore(store, "run@15", *setup())
    train(model, optimizer, 6)
    assert restore(store, "run@41", *setup()).exact
