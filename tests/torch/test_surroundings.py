"""Recording beside what else a training script does: rollbacks, kills, compilation, quantisation, other recorders."""

import copy
import pickle

import pytest
import torch
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from gradstore import ConflictError, InvalidInputError, NoPayloadError
from gradstore.torch import audit, record, restore, weights_at
from tests.torch.loops import assert_equal_bits, assert_restores, forge, loss_of, network, plain_step, state_of, watch
from tests.torch.test_record import Loader, make, train


@pytest.mark.filterwarnings("ignore")
def test_observers_may_resize_their_buffers(store):
    def quantised():
        model = nn.Sequential(nn.Linear(8, 3))
        model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86", version=0)
        model = torch.ao.quantization.prepare_qat(model)
        return model, optim.SGD(model.parameters())

    model, optimizer = quantised()
    states = watch(model, optimizer)
    with record(store, "run", model, optimizer):
        for _ in range(3):
            plain_step(model, optimizer)
    assert_restores(store, quantised, states, [3])


def test_a_tensor_whose_storage_is_freed_is_refused(store):
    tensor = torch.ones(100)
    tensor.untyped_storage().resize_(40)
    with pytest.raises(InvalidInputError, match="its storage has been freed"):
        store.put(tensor)


@pytest.mark.parametrize("how", ["load_state_dict", "restore", "clear", "in place"])
def test_an_optimizer_state_that_is_changed_from_outside_leaves_every_step_restorable(store, how):
    model, optimizer = make()
    states = watch(model, optimizer)
    with record(store, "run", model, optimizer):
        for step in range(1, 9):
            if step == 6:
                {
                    "load_state_dict": lambda: optimizer.load_state_dict(copy.deepcopy(states[2]["optimizer"])),
                    "restore": lambda: restore(store, "run@0", model, optimizer),
                    "clear": optimizer.state.clear,
                    "in place": optimizer.state[model[0].weight]["exp_avg"].zero_,
                }[how]()
            for state in optimizer.state.values():  # as when it is offloaded and brought back, which is no change
                state["exp_avg_sq"] = state["exp_avg_sq"].clone()
            plain_step(model, optimizer)
    assert [version.step for version in store.log("run") if "snapshot" in version.attachments] == [0]
    for step in (5, 6, 8):
        restore(store, f"run@{step}", *(fresh := make()))
        assert_equal_bits(state_of(*fresh), states[step])
    assert (audit(store, "run").step, audit(store, "run").kind) == (6, "edit")
    assert audit(store, "run", allow_edits=True).edited == (6,)


@pytest.mark.parametrize("closure", [None, lambda: None])
def test_a_state_that_is_loaded_into_a_fresh_optimizer_is_noticed(store, closure):
    plain_step(*(trained := make()))
    model, optimizer = make()
    with record(store, "run", model, optimizer):
        optimizer.load_state_dict(trained[1].state_dict())
        loss_of(model).backward()
        optimizer.step(closure)
    restore(store, "run", *(fresh := make()))
    assert_equal_bits(state_of(*fresh), state_of(model, optimizer))


@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW])
def test_the_step_that_a_distributed_checkpoint_makes_on_an_empty_state_does_not_count(store, kind):
    model = network()
    optimizer = kind(model.parameters())
    with record(store, "run", model, optimizer):
        for _ in range(2):
            optimizer.zero_grad()
            get_optimizer_state_dict(model, optimizer)
            plain_step(model, optimizer)
    assert restore(store, "run", model, optimizer).step == 2


def test_a_run_that_lost_its_last_steps_goes_on_from_a_checkpoint_and_the_audit_shows_the_gap(store):
    states = train(store, 9)
    store.set_ref("run", "run@6")
    model, optimizer = make()
    model.load_state_dict(states[9]["model"])
    optimizer.load_state_dict(states[9]["optimizer"])
    with pytest.raises(ConflictError, match="with a gap, pass rewind=True"):
        record(store, "run", model, optimizer, start_step=9)
    with (
        pytest.warns(UserWarning, match="lacks step 9"),
        record(store, "run", model, optimizer, start_step=9, rewind=True),
    ):
        plain_step(model, optimizer)
    assert [version.step for version in store.log("run")][:3] == [10, 9, 6]
    restore(store, "run", *(fresh := make()))
    assert_equal_bits(state_of(*fresh), state_of(model, optimizer))
    assert (audit(store, "run").step, audit(store, "run").kind) == (9, "edit")
    report = audit(store, "run", allow_edits=True)
    assert (report.ok, report.edited, report.replayed) == (True, (9,), 7)


def test_a_forged_new_beginning_fails_the_audit(store):
    train(store, 12, snapshot_every=5)
    forge(store, 5, lambda _, kept: kept.pop("settings"))
    assert audit(store, "forged").step == 5


def test_the_audit_covers_what_has_not_expired_and_says_so(store):
    train(store, 17, snapshot_every=5)
    store.expire("run", keep_last=4)
    store.gc()
    report = audit(store, "run")
    assert (report.ok, report.replayed) == (True, 7)
    assert report.message.startswith("steps 10 to 17 follow from each other bit for bit; the steps before them have")
    with pytest.raises(NoPayloadError, match="no unexpired snapshot before"):
        audit(store, "run@7")
    with pytest.raises(NoPayloadError, match="run@7 cannot be restored: its snapshot, at step 5, has expired"):
        restore(store, "run@7", *make())


@pytest.mark.parametrize("ending", ["end_step", "flush"])
def test_the_last_step_keeps_its_extras_however_the_iteration_ends(store, ending):
    (model, optimizer), loader = make(), Loader()
    with record(store, "run", model, optimizer, extra=[loader]) as recorder:
        for _ in range(3):
            plain_step(model, optimizer)
            next(loader)
            getattr(recorder, ending)()
    restore(store, "run@3", model, optimizer, extra=[fresh := Loader()])
    assert fresh.at == 3


def test_a_compiled_step_is_recorded_and_its_rounding_is_told_from_tampering(store):
    model = nn.Linear(8, 3)
    optimizer = optim.AdamW(model.parameters(), lr=0.01)
    compiled = torch.compile(optimizer.step, backend="eager")
    with pytest.warns(UserWarning, match="runs under torch.compile"), record(store, "run", model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            loss_of(model).backward()
            compiled()
    report = audit(store, "run")
    assert (report.kind, report.message.rpartition("; ")[2]) == ("environment", "the step was compiled and is eager")
    assert audit(store, "run", tolerance=1e-4).replayed == 3


def test_two_recorders_share_a_scaler_which_stays_picklable(store):
    pairs, scaler = [make(), make()], torch.amp.GradScaler("cpu")
    first, second = (record(store, f"run{n}", *pair, scaler=scaler) for n, pair in enumerate(pairs))
    assert b"gradstore" not in pickle.dumps(scaler)
    for closing in (first, second, second):
        for model, optimizer in pairs:
            scaler.scale(loss_of(model) * torch.inf).backward()
            scaler.step(optimizer)
        scaler.update()
        closing.close()
    assert (store.info("run0").step, store.info("run1").step, "step" in vars(scaler)) == (1, 2, False)


def test_a_restore_leaves_no_gradient_behind_and_works_in_inference_mode(store):
    states = train(store, 4)
    model, optimizer = make()
    loss_of(model).backward()
    with torch.inference_mode():
        restore(store, "run@0", model, optimizer)
        restore(store, "run@3", model, optimizer)
    assert all(each.grad is None for each in model.parameters())
    for name, gradient in store.get("run@4", framework="torch").items():
        model.get_parameter(name).grad = gradient
    optimizer.step()
    assert_equal_bits(optimizer.state_dict(), states[4]["optimizer"])


def test_activation_checkpointing_leaves_no_prefix(store):
    model = network()
    model[1] = checkpoint_wrapper(model[1])
    with record(store, "run", model, optimizer := optim.AdamW(model.parameters())):
        plain_step(model, optimizer)
    assert_equal_bits(weights_at(store, "run"), model.state_dict())
    assert restore(store, "run", *make()).exact


def test_a_path_for_a_store_and_a_wrong_scaler_are_refused(store):
    for call in (
        lambda: record("runs.gs", "run", *make()),
        lambda: restore("runs.gs", "run", *make()),
        lambda: audit("runs.gs", "run"),
    ):
        with pytest.raises(InvalidInputError, match=r"expected a store, as `gradstore\.open` gives it"):
            call()
    with pytest.raises(InvalidInputError, match="scaler must be a GradScaler"):
        record(store, "run", *make(), scaler=True)
    assert not store.refs


def wide():
    model = nn.Sequential(nn.Linear(8, 600), nn.Linear(600, 600), nn.Linear(600, 600), nn.Linear(600, 3))
    return model, optim.SGD(model.parameters(), lr=1e-3)


def test_large_tensors_are_recorded_alike_on_one_thread_and_on_several(store, monkeypatch):
    """The second layer's gradients are noise, and the third's are coded against the step before, or repeat it."""

    def session(ref, cores, **options):
        monkeypatch.setattr("gradstore.recording.capture.default_threads", lambda: cores)
        torch.manual_seed(0)
        model, optimizer = wide()
        states, slow = watch(model, optimizer), torch.randn(600, 600)
        with record(store, ref, model, optimizer, **options):
            for step in range(4):
                model[1].weight.grad, model[2].weight.grad = torch.randn(600, 600), slow * (1 + min(step, 2) / 100)
                optimizer.step()
                model[2].weight.data[5, 5] += step == 1
        return states

    states = session("run", 8)
    session("serial", 1)
    session("bare", 8, codec="fingerprint")
    assert store.refs["run"] == store.refs["serial"]
    assert store.info("run@3").tensors["2.weight"].delta
    assert store.info("bare").history_digest == store.info("run").history_digest
    assert_restores(store, wide, states, [4], allow_edits=True)
