"""The Triton kernels give the host's digests, samples and statistics."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

from gradstore.recording.capture import measure_nothing
from gradstore.recording.weight_digests import digest_weights
from gradstore.torch import record
from gradstore.torch.device import measuring
from gradstore.values.dtypes import DTYPES
from tests.helpers import ROOT
from tests.torch.loops import plain_step

pytestmark = pytest.mark.usefixtures("kernels")

QUANTIZED = {"qint8", "quint8", "qint32", "quint4x2", "quint2x4"}
TORCH_DTYPES = sorted(name for name in DTYPES.keys() - QUANTIZED if isinstance(vars(torch).get(name), torch.dtype))
# The interpreter takes seconds for each, so without a GPU one stands for each way in which the kernels read numbers.
INTERPRETED = {"float8_e4m3fn", "bfloat16", "float32", "float64", "int64", "complex64"}


def random_bits(rng, count, dtype, device):
    data = rng.integers(2 if dtype is torch.bool else 256, size=count * dtype.itemsize, dtype=np.uint8)
    return torch.from_numpy(data).to(device).view(dtype)


@pytest.fixture
def assert_as_on_host(store, monkeypatch):
    """The oracle is a plain put. The self-check is left out, so that it cannot hide a fault behind the host's path."""
    monkeypatch.setattr(measuring, "_compare_with_host", lambda *_: None)
    monkeypatch.setattr(measuring, "_self_check", measuring._SelfCheck())

    def check(tensors):
        named = {str(at): each for at, each in enumerate(tensors)}
        measured = measuring.measure(named, True)
        assert set(measured) == set(named)
        expected = store.info(store.put(named, codec="fingerprint")).tensors
        for name, host in expected.items():
            norm, mean, largest, zeros, nonfinite = measured[name].statistics
            assert measured[name].digest.hex() == host.digest, measured[name].spec
            assert (zeros, nonfinite) == (host.zeros, host.nonfinite)
            assert (norm, largest) == pytest.approx((host.norm, host.max_abs), rel=1e-6, abs=0)
            assert mean == pytest.approx(host.mean, abs=1e-6 * host.max_abs)
        on_device, on_host = (digest_weights(named, each) for each in (lambda *_: measured, measure_nothing))
        assert [each[:2] for each in on_device.values()] == [each[:2] for each in on_host.values()]

    return check


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=() if each in INTERPRETED else pytest.mark.cuda) for each in TORCH_DTYPES]
)
def test_every_dtype(assert_as_on_host, rng, device, name):
    data = random_bits(rng, 36_000, getattr(torch, name), device)
    assert_as_on_host([data[0], data[1:4], data[3:303].view(3, 100), data[5:]])


def test_every_size_around_a_block_a_chunk_and_a_level_of_the_tree_at_every_alignment(assert_as_on_host, rng, device):
    data = random_bits(rng, 10_000, torch.uint8, device)
    sizes = [*range(1, 130), *(1024 * chunks - less for chunks in (1, 2, 3, 4, 5, 8, 9) for less in range(-2, 20))]
    if device.type == "cpu":
        sizes = sizes[::7] + list(range(1008, 1016))
    assert_as_on_host([data[at % 17 :][:size] for at, size in enumerate(sizes)])


def test_headers_of_every_length(assert_as_on_host, rng, device):
    data = random_bits(rng, 24, torch.float16, device)
    assert_as_on_host([data.view(*[1] * axes, 24) for axes in range(0, 60, 1 if device.type == "cuda" else 5)])


def test_every_kind_of_stride(assert_as_on_host, rng, device):
    data = random_bits(rng, 120, torch.float32, device).view(2, 3, 4, 5)
    numbers = torch.randn(3, 4, dtype=torch.complex64, device=device)
    views = [data.mT, data[:, 1], data[..., ::2], data[0, 0, 0].expand(3, 5), data[..., :1, :1], data[0, 0, :, 0]]
    assert_as_on_host([*views, data.to(memory_format=torch.channels_last), numbers.conj(), numbers.conj().imag])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_extreme_values(assert_as_on_host, device, dtype):
    limits = torch.finfo(dtype)
    rows = [[0, -0.0], [torch.nan], [torch.inf, -torch.inf, 3, 0], [limits.max / 2] * 3, [limits.tiny / 8, 0] * 2]
    assert_as_on_host([torch.tensor(row, dtype=dtype, device=device) for row in rows])


def test_tensors_are_split_among_launches(assert_as_on_host, rng, device, monkeypatch):
    monkeypatch.setattr(measuring, "BATCH_BYTES", 60)
    monkeypatch.setattr(measuring, "COPIED_BYTES", 30)
    square = random_bits(rng, 6, torch.float32, device).view(2, 3)
    assert_as_on_host([square, square.T, square.mT, square[0], square.double(), square])


@pytest.mark.cuda
def test_thousands_of_tensors_of_random_sizes(assert_as_on_host, rng, device):
    data = random_bits(rng, 1 << 20, torch.bfloat16, device)
    assert_as_on_host([data[at:][: int(2 ** rng.uniform(0, 19))] for at in range(3000)])


@pytest.mark.cuda
def test_a_tensor_of_more_than_four_billion_elements(assert_as_on_host, device):
    assert_as_on_host([torch.randint(256, (2**32 + 12_345,), dtype=torch.uint8, device=device)])


def test_what_the_kernels_cannot_read_is_left_to_the_host(device):
    dense = torch.ones(2, 2, device=device)
    others = {"sparse": dense.to_sparse(), "empty": dense[:0], "number": 3, "meta": dense.to("meta")}
    assert list(measuring.measure(others | {"dense": dense}, False)) == ["dense"]


def record_two_steps(store, ref, device):
    """With an edit between them."""
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 1, device=device)
    optimizer = torch.optim.SGD(model.parameters())
    with record(store, ref, model, optimizer, codec="fingerprint"):
        plain_step(model, optimizer)
        model.bias.data.add_(1)
        plain_step(model, optimizer)
    assert "edits" in store.info(ref).attachments
    return store.info(ref).history_digest


def test_a_run_has_the_same_history_digest_with_and_without_the_kernels(store, device, monkeypatch):
    with_kernels = record_two_steps(store, "device", device)
    monkeypatch.setattr(measuring, "DEVICE_TYPES", set())
    assert record_two_steps(store, "host", device) == with_kernels


def test_with_fingerprints_only_the_writer_thread_waits_for_the_kernels(store, device, monkeypatch):
    launch, waiters = measuring._launch, []

    def noting_waits(*arguments):
        wait = launch(*arguments)
        return lambda: waiters.append(threading.current_thread()) or wait()

    model = torch.nn.Linear(8, 1, bias=False, device=device)
    model.register_buffer("mean", torch.zeros(1, device=device))
    optimizer = torch.optim.SGD(model.parameters())
    with record(store, "run", model, optimizer, codec="fingerprint", rank_fingerprints=True) as recorder:
        monkeypatch.setattr(measuring, "_launch", noting_waits)
        plain_step(model, optimizer)
        assert threading.current_thread() not in waiters
        recorder.flush()
    assert waiters


def without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "gradstore.torch.device.launching", raising=False)


def with_a_wrong_digest(monkeypatch):
    monkeypatch.setattr("gradstore.torch.device.launching._Batch.merge_trees", lambda self, nodes: nodes[: self._count])


def with_wrong_statistics(monkeypatch):
    monkeypatch.setattr("gradstore.torch.device.launching._Batch.combine_parts", lambda _, parts: parts[:3] * 2)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(without_triton, "triton"), (with_a_wrong_digest, "the digest of"), (with_wrong_statistics, "the statistics of")],
)
def test_the_host_takes_over_with_one_warning(store, device, monkeypatch, fault, cause):
    monkeypatch.setattr(measuring, "_self_check", measuring._SelfCheck())
    fault(monkeypatch)
    with pytest.warns(UserWarning, match=f"cannot hash on {device}.*{cause}") as caught:
        digest = record_two_steps(store, "fallback", device)
    assert [each.category for each in caught].count(UserWarning) == 1
    monkeypatch.setattr(measuring, "DEVICE_TYPES", set())
    assert record_two_steps(store, "host", device) == digest


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile_without_a_gpu(tmp_path, capability):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.torch.device.compile_kernels", str(capability)]
    subprocess.run(command, cwd=ROOT, env=environment, check=True)
    built = {path.stem for path in tmp_path.rglob("*.cubin")}
    assert built == {"gather_bytes", "hash_chunks", "merge_level", "measure_parts", "combine_parts"}
