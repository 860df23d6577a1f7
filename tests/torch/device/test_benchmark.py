"""The GPU benchmark runs, on a model that is small enough for Triton's interpreter."""

import math

import pytest

from benchmarks import gpu
from gradstore.torch.device import measuring

pytestmark = pytest.mark.slow


def test_the_gpu_benchmark_reports_every_figure(kernels, device, tmp_path, capsys, monkeypatch):
    def hashing(training, original=gpu.hashing):
        """The interpreter would take minutes for the rest. test_kernels.py records with the kernels."""
        bar = original(training)
        monkeypatch.setattr(measuring, "DEVICE_TYPES", {"cuda"})
        return bar

    monkeypatch.setattr(gpu, "hashing", hashing)
    tiny = gpu.Setup(device.type, 3, 2, layers=1, heads=1, batch=1, length=2, stretch=2, rounds=1, compiler="eager")
    bars = gpu.run(tmp_path, tmp_path, tiny)
    assert [math.isfinite(bar.value) and bar.value > 0 for bar in bars] == [True] * 5
    assert capsys.readouterr().out.count("###") == 4
