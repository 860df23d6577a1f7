"""A tape is recorded and replayed on the device."""

import pytest
import torch

import gradstore
from tests.torch.loops import network
from tests.torch.tape.runs import assert_same_run, record_both


@pytest.fixture
def make(device):
    return lambda: (model := network().to(device), torch.optim.AdamW(model.parameters(), fused=True))


def test_a_deterministic_run_is_taped(tmp_path, make, deterministic):
    with gradstore.open(tmp_path, trust_tapes=True) as store:
        assert record_both(store, make) == "TTTTTTT"
        assert_same_run(store)


def test_a_gpu_needs_determinism(store, make, device):
    if device.type == "cpu":
        pytest.skip("the CPU's kernels are deterministic")
    with pytest.warns(UserWarning, match="use_deterministic_algorithms"):
        assert record_both(store, make) == "......."
