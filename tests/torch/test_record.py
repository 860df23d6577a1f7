import copy
import pickle
import random
import threading

import numpy as np
import pytest
import torch
from torch import optim

import gradstore
from gradstore import ConflictError, InvalidInputError, NoPayloadError
from gradstore.codecs import Fingerprint, Lossless
from gradstore.recording import writer
from gradstore.torch import audit, record, restore
from tests.helpers import python
from tests.torch.loops import (
    assert_equal_bits,
    assert_restores,
    build,
    loss_of,
    network,
    plain_step,
    state_of,
    train_built,
    watch,
)


def make():
    model = network()
    return model, optim.AdamW(model.parameters(), lr=0.01)


def train(store, steps, ref="run", **options):
    torch.manual_seed(0)
    model, optimizer = make()
    states = watch(model, optimizer)
    with record(store, ref, model, optimizer, **options):
        for _ in range(steps):
            plain_step(model, optimizer)
    return states


def test_recording_changes_nothing_and_leaves_nothing_behind(store):
    model, optimizer = make()
    for _ in range(20):
        plain_step(model, optimizer)
    assert_equal_bits(train(store, 20, snapshot_every=7)[-1], state_of(model, optimizer))
    with record(store, "other", model, optimizer, start_step=20) as recorder:
        plain_step(model, optimizer)
        assert b"gradstore" not in pickle.dumps((model, optimizer))
        plain_step(*copy.deepcopy((model, optimizer)))
    plain_step(model, optimizer)
    recorder.close()
    assert [version.step for version in store.log("other")] == [21, 20]
    assert store.get("run@0") == {}
    assert store.get("run@0", attachment="environment")["machine"]["torch"] == torch.__version__


class Loader:
    def __init__(self):
        self.at = 0

    def __next__(self):
        self.at += 1
        return torch.randn(16, 8) * (1 + self.at % 3) + random.random() + np.random.rand()

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


SCHEDULERS = {
    "one cycle": lambda optimizer: optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=40),
    "milestones": lambda optimizer: optim.lr_scheduler.MultiStepLR(optimizer, [10, 20, 25]),
}


@pytest.mark.parametrize("schedule", SCHEDULERS)
@pytest.mark.parametrize("stop", [0, 20, 23])
def test_training_on_from_a_restored_step_equals_the_uninterrupted_run(store, schedule, stop):
    def session(ref, seed, last, start=None):
        torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
        model, optimizer = make()
        extra = {"scheduler": SCHEDULERS[schedule](optimizer), "loader": Loader()}
        if start:
            restore(store, start, model, optimizer, extra=extra)
        with record(store, ref, model, optimizer, snapshot_every=10, extra=extra) as recorder:
            while recorder.step < last:
                x = next(extra["loader"])
                optimizer.zero_grad()
                (model(x) - x[:, :3]).square().mean().backward()
                optimizer.step()
                extra["scheduler"].step()
                model[0].weight.data.mul_(0.999)
        return state_of(model, optimizer)

    whole = session("whole", 0, 35)
    session("cut", 0, 23)
    store.set_ref("resumed", f"cut@{stop}")
    assert_equal_bits(session("resumed", 1, 35, "resumed"), whole)
    assert store.info("resumed").history_digest == store.info("whole").history_digest


def test_extras_name_the_nearest_step_that_has_them_and_a_failed_restore_touches_nothing(store):
    train(store, 15, snapshot_every=10, extra=[Loader()])
    model, optimizer = make()
    before = state_of(model, optimizer)
    with pytest.raises(NoPayloadError, match=r"run@13 keeps no extras.* is 10"):
        restore(store, "run@13", model, optimizer, extra=[Loader()])
    with pytest.raises(gradstore.NotFoundError, match="no extra 'loader'"):
        restore(store, "run@10", model, optimizer, extra={"loader": Loader()})
    with pytest.raises(InvalidInputError, match=r"torch\.optim\.AdamW, not torch\.optim\.SGD"):
        restore(store, "run@10", model, optim.SGD(model.parameters()))
    with pytest.raises(
        InvalidInputError, match=r"'0.weight' is torch.bfloat16\[24, 8\] in the model, but torch.float32"
    ):
        restore(store, "run@10", network(torch.bfloat16))
    with pytest.raises(InvalidInputError, match="not written by `record`"):
        restore(store, store.put(1), model)
    assert_equal_bits(state_of(model, optimizer), before)


def test_a_ref_is_resumed_only_from_the_state_of_its_head(store):
    states = train(store, 12)
    model, optimizer = make()
    with pytest.raises(ConflictError, match=r"'0.weight' is not as it was at step 12.*set_ref\('branch', 'run@STEP'\)"):
        record(store, "run", model, optimizer)
    model.load_state_dict(states[12]["model"])
    with pytest.raises(ConflictError, match="the optimizer's"):
        record(store, "run", model, optimizer)
    restore(store, "run@8", model, optimizer)
    with pytest.raises(ConflictError, match=r"at step 12, not 8.*'run@8'"):
        record(store, "run", model, optimizer, start_step=8)
    old = store.refs["run"]
    with record(store, "run", model, optimizer, start_step=8, rewind=True):
        plain_step(model, optimizer)
    assert (store.info("run").step, store.heads, audit(store, "run").ok) == (9, [old], True)


def test_weights_changed_from_outside_are_stored_and_reported(store):
    model, optimizer = make()
    states = watch(model, optimizer)
    with record(store, "run", model, optimizer):
        for step in range(1, 21):
            plain_step(model, optimizer)
            if step in (6, 11):
                model[4].weight.data.clamp_(-0.1, 0.1)
    assert_restores(store, make, states, [6, 7, 20], allow_edits=True)
    report = audit(store, "run")
    assert (report.ok, report.step, report.tensor, report.kind) == (False, 7, "4.weight", "edit")
    assert audit(store, "run", allow_edits=True).edited == (7, 12)


@pytest.mark.parametrize("place", ["before backward", "before step", "after step", "after zero_grad"])
def test_a_log_reaches_its_step_from_anywhere_in_the_loop(store, place):
    model, optimizer = make()
    with record(store, "run", model, optimizer) as recorder:
        for step in range(1, 7):
            loss = loss_of(model)
            actions = {
                "before backward": loss.backward,
                "before step": optimizer.step,
                "after step": optimizer.zero_grad,
                "after zero_grad": int,
            }
            for name, action in actions.items():
                if name == place:
                    recorder.log(n=torch.tensor(step))
                action()
            if step == 3:
                recorder.log(accuracy=0.5)
        with pytest.raises(InvalidInputError, match="step 2 takes no logs"):
            recorder.log(2, late=1)
    assert [version.meta.get("n") for version in store.log("run")] == [6, 5, 4, 3, 2, 1, None]
    assert store.info("run@3").meta["accuracy"] == 0.5


def test_one_log_after_a_flush_does_not_shift_the_later_ones(store):
    model, optimizer = make()
    with record(store, "run", model, optimizer) as recorder:
        for step in range(1, 6):
            plain_step(model, optimizer)
            if step == 2:
                recorder.flush()
            recorder.log(n=step)
    assert [version.meta.get("n") for version in store.log("run")] == [5, 4, 3, None, 1, None]


@pytest.mark.parametrize("options", [{"codec": "fingerprint"}, {"every": 4}, {"names": "4.*"}, {"window": 3}], ids=str)
def test_a_partial_run_restores_exactly_at_snapshots_and_between_them_only_on_request(store, options):
    states = train(store, 17, snapshot_every=10, **options)
    model, optimizer = make()
    with pytest.raises(NoPayloadError, match=r"run@12 cannot be restored exactly.*snapshot at step 10"):
        restore(store, "run@12", model, optimizer)
    with pytest.raises(NoPayloadError, match="cannot be audited"):
        audit(store, "run")
    assert not restore(store, "run@12", model, optimizer, approximate=True).exact
    assert restore(store, "run@10", model, optimizer).exact
    assert_equal_bits(state_of(model, optimizer), states[10])
    steps = [version.step for version in store.log("run")][::-1]
    assert steps == ([0, 4, 8, 10, 12, 16] if "every" in options else list(range(18)))
    assert len(store.info("run").tensors) == (2 if "names" in options else 6)


def test_the_codec_and_the_snapshots_leave_the_history_digest_alone(store):
    train(store, 9)
    train(store, 9, "bare", codec="fingerprint", snapshot_every=2)
    assert store.info("run").history_digest == store.info("bare").history_digest


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("fingerprint", [Fingerprint(), {"*": "fingerprint"}, {"*.weight": Fingerprint(), "*.bias": "fingerprint"}]),
        ("lossless", [Lossless(), "lossless:level=default", {"*": Lossless()}, {"no such layer": "fingerprint"}]),
    ],
)
def test_every_spelling_of_a_codec_records_the_same_versions(store, name, spellings):
    for number, codec in enumerate([name, gradstore.Compressor(name), *spellings]):
        torch.manual_seed(0)
        model, optimizer = build(optim.LBFGS, torch.float32, {})
        with record(store, f"run{number}", model, optimizer, codec=codec, snapshot_every=2):
            for _ in range(3):
                model[0].bias.data += 0.1
                train_built(model, optimizer, 1)
    assert len(set(store.refs.values())) == 1


def test_a_codec_map_keeps_no_values_of_the_gradients_that_it_fingerprints(store):
    model, optimizer = build(optim.LBFGS, torch.float32, {})
    with record(store, "run", model, optimizer, codec={"0.*": Fingerprint()}):
        train_built(model, optimizer, 1)
    for prefix, attachment in (("", None), ("closure/1/gradients/", "settings")):
        assert store.get("run", attachment=attachment, names=f"{prefix}4.weight")
        with pytest.raises(NoPayloadError):
            store.get("run", attachment=attachment, names=f"{prefix}0.weight")


def test_a_run_that_fingerprints_only_frozen_weights_can_be_replayed(store):
    model, optimizer = make()
    model[0].requires_grad_(False)
    states = watch(model, optimizer)
    with record(store, "run", model, optimizer, codec={"0.*": "fingerprint"}):
        for _ in range(3):
            plain_step(model, optimizer)
    assert_restores(store, make, states, [3])


def test_a_snapshot_is_coded_against_the_one_before(store):
    model = torch.nn.Sequential(torch.nn.Linear(8, 512), torch.nn.Linear(512, 3))
    optimizer = optim.SGD(model.parameters(), lr=1e-4)
    with record(store, "run", model, optimizer, snapshot_every=5):
        for _ in range(5):
            plain_step(model, optimizer)
    assert store.info("run").attachments["snapshot"].tensors["weights/0.weight"].delta


def test_the_flight_recorder_dumps_when_a_gradient_turns_non_finite_and_on_request(store):
    model, optimizer = make()
    with record(store, "run", model, optimizer, window=4) as recorder:
        for step in range(1, 16):
            optimizer.zero_grad()
            (loss_of(model) * (float("nan") if step == 12 else 1)).backward()
            optimizer.step()
            if step == 2:
                assert recorder.dump() == "run/window-2"
    assert sorted(store.refs) == ["run", "run/window-12", "run/window-2"]
    dumped = list(store.replay("run/window-12", start=9))
    assert [bool(np.isnan(value["0.weight"]).any()) for _, value in dumped] == [False, False, False, True]
    assert [version.history_digest for version, _ in dumped] == [
        store.info(f"run@{n}").history_digest for n in range(9, 13)
    ]
    for revision in ("run@12", "run/window-12@8"):
        with pytest.raises(NoPayloadError):
            store.get(revision)
    assert not store.heads


def test_an_exception_flushes_and_passes_through(store):
    model, optimizer = make()
    with pytest.raises(KeyboardInterrupt), record(store, "run", model, optimizer):  # noqa: PT012
        for _ in range(5):
            plain_step(model, optimizer)
        raise KeyboardInterrupt
    assert store.info("run").step == 5


def test_a_recorder_that_is_never_closed_flushes_at_exit(store):
    start = "m, o = make(); record(gradstore.open(sys.argv[1]), 'run', m, o)"
    python(
        f"import sys; from tests.torch.test_record import *; {start}; [plain_step(m, o) for _ in 'four']", store.path
    )
    assert store.info("run").step == 4


def test_a_failed_write_is_raised_in_the_training_thread(store):
    model, optimizer = make()
    with pytest.raises(ConflictError, match="'run' is at"), record(store, "run", model, optimizer, queue_bytes=0):  # noqa: PT012
        store.put("an intruder", ref="run")
        for _ in range(5):
            plain_step(model, optimizer)
        pytest.fail("training went on unrecorded")


def test_training_waits_when_the_queue_is_full_and_no_sooner(store, monkeypatch):
    (model, optimizer), put, gate = make(), writer.put, threading.Event()
    step_bytes = sum(each.nbytes for each in model.state_dict().values())
    with record(store, "run", model, optimizer, queue_bytes=3 * step_bytes):
        monkeypatch.setattr(writer, "put", lambda *a, **k: gate.wait(60) and put(*a, **k))
        for _ in range(4):  # three in the queue, and the latest
            plain_step(model, optimizer)
        fifth = threading.Thread(target=plain_step, args=(model, optimizer))
        fifth.start()
        fifth.join(0.5)
        assert fifth.is_alive()
        gate.set()
        fifth.join()
    assert audit(store, "run").replayed == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"snapshot_evry": 5}, "did you mean 'snapshot_every'"),
        ({"every": 0}, "every must be"),
        ({"backward": "yes"}, "backward must be"),
        ({"codec": "zip"}, "'zip'"),
        ({"names": "fc.*"}, "matches 'fc"),
        ({"extra": {"lr": 0.1}}, "'lr', a float"),
        ({"window": 2, "codec": "fingerprint"}, "window"),
        ({"window": 2, "codec": Fingerprint()}, "window"),
        ({"window": 2, "codec": {"*": "fingerprint"}}, "window"),
    ],
)
def test_a_wrong_option_writes_and_attaches_nothing(store, options, message):
    model, optimizer = make()
    with pytest.raises(gradstore.GradStoreError, match=message):
        record(store, "run", model, optimizer, **options)
    assert not store.refs
    assert not optimizer._optimizer_step_pre_hooks
