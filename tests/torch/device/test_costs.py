"""What recording and replay may take from a GPU: no waiting, no second copy, and bounded pinned memory."""

import gc

import pytest
import torch
from torch import nn, optim

import gradstore
from gradstore.torch import audit, record, restore, weights_at
from gradstore.values import pinned
from tests.torch.loops import assert_equal_bits, loss_of, network, plain_step, train_built

pytestmark = pytest.mark.cuda

MB = 1 << 20


def large(device):
    """128 MB of weights."""
    model = nn.Sequential(nn.Linear(8, 2048), *(nn.Linear(2048, 2048) for _ in range(8)), nn.Linear(2048, 3))
    return model.to(device), optim.AdamW(model.parameters(), fused=True)


def allocated():
    gc.collect()
    torch.cuda.synchronize()
    return torch.cuda.memory_allocated()


@pytest.mark.parametrize("options", [{}, {"backward": True}, {"rank_fingerprints": True}], ids=str)
def test_training_with_fingerprints_never_waits_for_the_gpu(store, device, options):
    """The GPU is held up for seconds, and two whole steps are queued behind that."""
    model, scaler = network().to(device), torch.amp.GradScaler()
    optimizer = optim.AdamW(model.parameters(), lr=torch.tensor(0.01, device=device), fused=True)

    def step():
        optimizer.zero_grad()
        scaler.scale(loss := loss_of(model)).backward()
        scaler.step(optimizer)
        scaler.update()
        recorder.log(loss=loss)

    with record(store, "run", model, optimizer, codec="fingerprint", scaler=scaler, **options) as recorder:
        for _ in range(3):
            step()
        torch.cuda._sleep(5_000_000_000)
        hold_up = torch.cuda.current_stream().record_event()
        for _ in range(2):
            step()
        assert not hold_up.query()
    assert store.info("run").step == 5


def test_with_fingerprints_only_digests_cross_the_bus(store, device, monkeypatch):
    model, optimizer = large(device)
    with record(store, "run", model, optimizer, codec="fingerprint"):
        train_built(model, optimizer, 2)
        copied, start_copy = [], pinned.start_copy
        monkeypatch.setattr(pinned, "start_copy", lambda data: copied.append(len(data)) or start_copy(data))
        monkeypatch.setattr(torch.Tensor, "cpu", None)
        plain_step(model, optimizer)
        monkeypatch.undo()
    assert 0 < sum(copied) < 20_000


@pytest.mark.parametrize("codec", ["lossless", "fingerprint"])
def test_recording_holds_no_second_copy_on_the_gpu(store, device, codec):
    model, optimizer = large(device)

    def peak_of_steps():
        torch.cuda.reset_peak_memory_stats()
        train_built(model, optimizer, 3)
        return torch.cuda.max_memory_allocated()

    peak_of_steps()
    unrecorded = peak_of_steps()
    with record(store, "run", model, optimizer, codec=codec, snapshot_every=2):
        assert peak_of_steps() < unrecorded + 8 * MB
    with record(store, "run", model, optimizer, codec=codec):  # it goes on from step 3, which takes a replay to check
        assert peak_of_steps() < unrecorded + 8 * MB


def test_a_replay_leaves_nothing_on_the_gpu(store, device):
    model, optimizer = large(device)
    with record(store, "run", model, optimizer):
        train_built(model, optimizer, 2)
    optimizer.zero_grad()
    before = allocated()
    results = restore(store, "run", model, optimizer), weights_at(store, "run"), audit(store, "run")
    assert results[0].exact
    assert allocated() < before + MB


def test_a_state_larger_than_the_pinned_pool_crosses_whole(store, device, monkeypatch):
    monkeypatch.setattr(pinned, "MAX_BUFFERS", 4)
    monkeypatch.setattr(pinned, "_buffers", type(pinned._buffers)())
    model, optimizer = large(device)
    with record(store, "run", model, optimizer, snapshot_every=2):
        train_built(model, optimizer, 3)
    assert len(pinned._buffers) == 4
    assert_equal_bits(weights_at(store, "run"), model.state_dict())


@pytest.fixture
def leave_free():
    """Limits this process to the GPU memory that it has now, and so many bytes."""

    def limit(size):
        allocated()
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)

    yield limit
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_replay_that_runs_out_of_memory_says_so_and_a_snapshot_still_restores(store, device, leave_free):
    model, optimizer = large(device)
    with record(store, "run", model, optimizer, snapshot_every=2):
        train_built(model, optimizer, 3)
    expected = {name: each.cpu() for name, each in model.state_dict().items()}
    leave_free(40 * MB)
    for replay in (lambda: restore(store, "run", model, optimizer), lambda: audit(store, "run")):
        with pytest.raises(gradstore.LimitError, match="the GPU ran out of memory"):
            replay()
    assert_equal_bits(model.state_dict(), expected)
    assert restore(store, "run@2", model, optimizer).exact


def test_recording_goes_on_when_the_gpu_has_no_room_for_the_kernels(store, device, leave_free):
    model = nn.Linear(16_384, 16_384, bias=False, device=device)
    model.weight.grad, optimizer = torch.ones_like(model.weight), optim.SGD(model.parameters(), fused=True)
    leave_free(0)
    with record(store, "run", model, optimizer, codec="fingerprint"):
        optimizer.step()
    assert store.info("run").tensors["weight"].norm == 16_384
