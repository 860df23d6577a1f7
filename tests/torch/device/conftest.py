"""These tests run on a GPU with `--device=cuda`, and otherwise on the CPU with Triton's interpreter."""

import warnings

import pytest
import torch

from gradstore.torch.device import measuring


@pytest.fixture(autouse=True)
def device(request):
    """A warning of gradstore's fails the test, or the host could take over from the kernels unnoticed."""
    name = request.config.getoption("--device")
    if name == "cuda" and not torch.cuda.is_available():
        pytest.exit("--device=cuda needs a GPU, and a build of PyTorch for CUDA", returncode=1)
    warnings.filterwarnings("error", category=UserWarning, module="gradstore")
    # PyTorch 2.11 and 2.12 warn of this even if `check_invariants` is given. gradstore checks the indices itself.
    warnings.filterwarnings("ignore", "Sparse invariant checks are implicitly disabled")
    return torch.device("cuda:0" if name == "cuda" else "cpu")


@pytest.fixture
def kernels(device, monkeypatch):
    """The kernels take the tensors on `device`, even if that is the CPU."""
    pytest.importorskip("triton")
    monkeypatch.setattr(measuring, "DEVICE_TYPES", {device.type})
    if device.type == "cpu":
        monkeypatch.setattr("gradstore.torch.device.launching.LANES", 1024)  # the interpreter's time goes by blocks
        warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton")  # NumPy's, of random bits


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
