"""A tape is recorded and replayed on the device."""

import pytest
import torch
from torch import nn
from torch._decomp import decompositions
from torch.nn import functional

import gradstore
from gradstore.torch.collectors import tape
from tests.torch.loops import network
from tests.torch.tape.runs import assert_same_run, record_both


@pytest.fixture
def make(device):
    return lambda: (model := network().to(device), torch.optim.AdamW(model.parameters(), fused=True))


def test_a_deterministic_run_is_taped(tmp_path, make, deterministic):
    with gradstore.open(tmp_path, trust_tapes=True) as store:
        assert record_both(store, make) == "TTTTTTT"
        assert_same_run(store)


@pytest.fixture
def as_gpu(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(tape, "CPU", torch.device("meta"))


def test_a_gpu_needs_determinism(store, make, as_gpu):
    with pytest.warns(UserWarning, match="use_deterministic_algorithms"):
        assert record_both(store, make) == "......."


def record_convolution(store, device, after=lambda y: y):
    def step(model, optimizer):
        optimizer.zero_grad()
        after(model(torch.randn(2, 3, 6, 6, device=device))).square().mean().backward()
        optimizer.step()

    return record_both(store, lambda: (m := nn.Conv2d(3, 4, 3, device=device), torch.optim.SGD(m.parameters())), step)


def test_convolutions_that_cudnn_chooses_by_timing_are_not_taped(store, device, as_gpu, deterministic, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with pytest.warns(UserWarning, match="cudnn.benchmark"):
        assert record_convolution(store, device) == "......."


def test_the_deterministic_forms_of_interpolation_and_padding_are_taped(tmp_path, device, deterministic):
    """On a GPU `functional` calls these decompositions. An operator that a tape lacks would have its result stored."""

    def after(y):
        if y.is_cuda:
            return functional.pad(functional.interpolate(y, (7, 7), mode="bilinear"), (1,) * 4, "replicate")
        return decompositions._replication_pad(decompositions._upsample_linear_vec(y, [7, 7], False, None), (1,) * 4)

    with gradstore.open(tmp_path, trust_tapes=True) as store:
        assert record_convolution(store, device, after) == "TTTTTTT"
        assert all(each.size < 100 or each.dtype == "uint8" for each in inputs_of(store, "run@2"))
        assert_same_run(store)


def inputs_of(store, revision):
    return [
        each for name in ("tape", "tape_shared") for each in store.get(revision, attachment=name)["inputs"].values()
    ]
