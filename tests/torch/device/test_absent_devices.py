"""What the recorder and a replay do about devices that this machine lacks. The tensors themselves are on the CPU."""

import pytest
import torch

from gradstore.recording.run import Call
from gradstore.torch import audit, record, restore, switches
from gradstore.torch.device import generators, placement
from gradstore.torch.live import LiveModel
from gradstore.torch.objects import TorchObjects
from gradstore.torch.recomputing import given_at
from gradstore.torch.rules import TorchRules
from tests.torch.loops import assert_equal_bits, loss_of, network, state_of, train_built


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


def test_cuda_is_initialized_before_its_generator_is_set(monkeypatch):
    """PyTorch defers both calls until then, and runs `manual_seed` after `set_rng_state` whichever came first."""
    calls = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: calls.append("init"))
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state: calls.append("set"))
    generators.load({"cuda": torch.zeros(16, dtype=torch.uint8)}, {})
    assert calls == ["init", "set"]


def test_a_cpu_generator_of_an_optimizer_whose_weights_are_on_a_gpu_stays_on_the_cpu():
    objects, generator = TorchObjects(), torch.Generator().manual_seed(1)
    objects.device = torch.device("cuda")
    assert torch.equal(objects.rebuild(objects.describe(generator)).get_state(), generator.get_state())


def test_a_replay_knows_the_gpu_of_an_optimizer_that_is_not_the_last(store, monkeypatch):
    """The meta device stands in for the GPU."""
    model = network()
    first, *others = model.parameters()
    optimizers = [torch.optim.SGD([first]), torch.optim.SGD(others)]
    with monkeypatch.context() as patch:
        patch.setattr(placement, "layout_of", lambda weight: ("cuda:0", None) if weight is first else placement.PLAIN)
        with record(store, "run", model, optimizers, check_bytes=0):
            loss_of(model).backward()
            for optimizer in optimizers:
                optimizer.step()
    monkeypatch.setattr(placement, "replay_device", lambda name, _: torch.device("cpu" if name == "cpu" else "meta"))
    rules = TorchRules(None)
    state, environment = (
        store.get("run@0", attachment=each, framework="torch") for each in ("snapshot", "environment")
    )
    for number in range(2):
        state = rules.replay(environment, state, Call({}, given_at(store, store.info("run"), number), {}))
    assert {each.type for each in rules.devices} == {"meta", "cpu"}


def test_a_replay_sets_the_precisions_of_cudnn_and_cublas():
    with torch.backends.cudnn.flags(allow_tf32=False):
        recorded = switches.read()
    if not {"RNN precision", "float16 accumulation"} <= recorded.keys():
        pytest.skip("this PyTorch lacks these switches")
    before = switches.read()
    with switches.set_to(recorded | {"float16 accumulation": True}):
        assert torch.backends.cudnn.rnn.fp32_precision != "tf32"
        assert torch.backends.cuda.matmul.allow_fp16_accumulation
    assert switches.read() == before


def test_a_get_ignores_the_default_device(store):
    version = store.put({"empty": torch.zeros(0, 2), "sparse": torch.eye(2).to_sparse()})
    with torch.device("meta"):
        assert all(each.is_cpu for each in store.get(version, framework="torch").values())
