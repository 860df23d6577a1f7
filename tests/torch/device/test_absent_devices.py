"""What the recorder and a replay do about devices that this machine lacks. The tensors themselves are on the CPU."""

import pytest
import torch

from gradstore.torch import audit, record, restore
from gradstore.torch.device import placement
from gradstore.torch.live import LiveModel
from tests.torch.loops import assert_equal_bits, network, state_of, train_built


def adamw():
    model = network()
    return model, torch.optim.AdamW(model.parameters())


@pytest.mark.parametrize("kind", ["mps", "xpu"])
def test_an_untested_kind_of_device_is_warned_of_once_at_the_first_step(store, monkeypatch, kind):
    monkeypatch.setattr(LiveModel, "trained_devices", {torch.device(kind, 0)})
    model, optimizer = adamw()
    with record(store, "run", model, optimizer):
        with pytest.warns(UserWarning, match=f"not been tested on {kind} devices"):
            train_built(model, optimizer, 1)
        train_built(model, optimizer, 2)  # the `device` fixture turns a second warning into an error


@pytest.mark.skipif(torch.cuda.is_available(), reason="the replay would run on the GPU")
def test_a_run_that_names_a_gpu_is_replayed_on_the_cpu_if_there_is_none(store, monkeypatch):
    model, optimizer = adamw()
    with monkeypatch.context() as patch:
        patch.setattr(placement, "layout_of", lambda weight: ("cuda:3", None))
        with record(store, "run", model, optimizer):
            train_built(model, optimizer, 3)
    assert store.get("run@0", attachment="environment")["layouts"]["0.weight"][0] == "cuda:3"
    restored = restore(store, "run", *(fresh := adamw()))
    assert (restored.exact, restored.replayed) == (True, 3)
    assert_equal_bits(state_of(*fresh), state_of(model, optimizer))


def test_an_audit_of_the_first_backward_pass_knows_that_it_runs_on_the_recorded_gpu(store, monkeypatch):
    monkeypatch.setattr(placement, "device_names", lambda devices: "a GPU" if devices else None)
    model, optimizer = adamw()

    def backward(model, step, factor=1 + 1e-6):
        (factor * sum(each.square().sum() for each in model.parameters())).backward()

    with record(store, "run", model, optimizer):
        backward(model, 1, factor=1)
        optimizer.step()
    report = audit(store, "run", model=model, recompute=backward)
    assert (report.step, report.kind) == (1, "environment")
    assert "use_deterministic_algorithms" in report.message
