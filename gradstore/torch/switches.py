"""The process-wide switches that change results: read them while recording, and set them for a replay."""

from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import torch

from gradstore.errors import parsing
from gradstore.runtime.floats import flushes_denormals
from gradstore.torch import compat
from gradstore.torch.compat import SERIAL_ELEMENTS
from gradstore.torch.objects import dtype_named

T = TypeVar("T")

DETERMINISTIC = "deterministic algorithms"

_Switch = tuple[Callable[[], Any], Callable[[Any], object]]


def _attribute(owner: Any, name: str) -> _Switch:
    return partial(getattr, owner, name), partial(setattr, owner, name)


_backends: Any = torch.backends
_cuda, _cudnn, _mkldnn = _backends.cuda, _backends.cudnn, _backends.mkldnn
# PyTorch 2.9 replaced `allow_tf32`, and reading that raises once a program has used its successor.
_PRECISIONS = (
    {
        "matmul precision": _attribute(_cuda.matmul, "fp32_precision"),
        "convolution precision": _attribute(_cudnn.conv, "fp32_precision"),
        "CPU matmul precision": _attribute(_mkldnn.matmul, "fp32_precision"),
        "CPU convolution precision": _attribute(_mkldnn.conv, "fp32_precision"),
    }
    if hasattr(_cudnn, "conv")
    else {"matmul tf32": _attribute(_cuda.matmul, "allow_tf32"), "convolution tf32": _attribute(_cudnn, "allow_tf32")}
)
_SWITCHES: dict[str, _Switch] = {  # set in this order, since the first one sets some of the others
    "float32 matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    **_PRECISIONS,
    "RNN precision": _attribute(getattr(_cudnn, "rnn", None), "fp32_precision"),
    # 0 is off, 1 warns of nondeterministic algorithms, 2 refuses them
    DETERMINISTIC: (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "default dtype": (lambda: str(torch.get_default_dtype()), lambda name: torch.set_default_dtype(dtype_named(name))),
    "compiler stance": (compat.compiler_stance, lambda stance: torch.compiler.set_stance(stance)),
    "deterministic convolutions": _attribute(_cudnn, "deterministic"),
    "bfloat16 reductions": _attribute(_cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    "float16 reductions": _attribute(_cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    "float16 accumulation": _attribute(_cuda.matmul, "allow_fp16_accumulation"),
    "cuDNN": _attribute(_cudnn, "enabled"),
    "cuDNN benchmark": _attribute(_cudnn, "benchmark"),
    "oneDNN": _attribute(_mkldnn, "enabled"),
    "flash attention": (_cuda.flash_sdp_enabled, _cuda.enable_flash_sdp),
    "efficient attention": (_cuda.mem_efficient_sdp_enabled, _cuda.enable_mem_efficient_sdp),
    "math attention": (_cuda.math_sdp_enabled, _cuda.enable_math_sdp),
    "cuDNN attention": (_cuda.cudnn_sdp_enabled, _cuda.enable_cudnn_sdp),
}


def read() -> dict[str, Any]:
    values = {}
    for name, (get, _) in _SWITCHES.items():
        # A precision's older name raises once a program has used the newer one, and an older PyTorch lacks a few.
        with suppress(RuntimeError, AttributeError):
            values[name] = get()
    return values


def read_for_kernels() -> tuple[Any, ...]:
    """The thread count and the few switches that programs set around a forward pass. This is quicker than `read`."""
    precisions = [get() for get, _ in _PRECISIONS.values()]
    return torch.get_num_threads(), flushes_denormals(), _mkldnn.enabled, _cudnn.enabled, *precisions


@contextmanager
def set_to(recorded: Mapping[str, Any]) -> Iterator[None]:
    """Set the recorded switches within a `with` block, ignoring those that this version of PyTorch lacks."""
    before = read()
    wanted = {name: recorded.get(name, value) for name, value in before.items()}
    try:
        if wanted != before:
            with parsing("a recorded switch of PyTorch"):
                _set(wanted)
        yield
    finally:
        if wanted != before:
            _set(before)


def _set(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if read().get(name) != value:
            _SWITCHES[name][1](value)


def read_autocast(device_types: Collection[str]) -> dict[str, str]:
    """The dtype for each kind of device on which this thread is inside `autocast`."""
    enabled = [
        each for each in device_types if torch.amp.is_autocast_available(each) and torch.is_autocast_enabled(each)
    ]
    return {each: str(torch.get_autocast_dtype(each)) for each in sorted(enabled)}


@contextmanager
def autocast_as(recorded: Mapping[str, str], device_types: Collection[str]) -> Iterator[None]:
    with ExitStack() as entered:
        if read_autocast(device_types) != recorded:
            for kind in device_types:
                dtype = dtype_named(recorded[kind]) if kind in recorded else None
                entered.enter_context(torch.autocast(kind, dtype, enabled=kind in recorded))
        yield


def read_flushing(with_workers: bool) -> list[bool]:
    """Whether this thread flushes denormals to zero and, if asked, whether its OpenMP workers do.

    `torch.set_flush_denormal` sets only the calling thread. A worker keeps the setting from when it was started.
    """
    if not with_workers:
        return [flushes_denormals()]
    denormals = torch.ones(2 * SERIAL_ELEMENTS, dtype=torch.int32, device="cpu").view(torch.float32)
    return [flushes_denormals(), not (denormals * 2.0).view(torch.int32)[-1].item()]


def with_flushing(recorded: list[bool], work: Callable[[], T]) -> T:
    """Call `work` with the recorded flushing of denormals. If that is not the present one, it runs in a new thread.

    A new thread gets new OpenMP workers, which is the only way to set theirs, and leaves the caller's as they are.
    """
    if not recorded or recorded == read_flushing(len(recorded) > 1):
        return work()
    threads = torch.get_num_threads()

    def in_new_thread() -> T:
        torch.set_num_threads(threads)
        torch.set_flush_denormal(bool(recorded[-1]))
        torch.ones(threads * SERIAL_ELEMENTS, device="cpu")  # starts the workers
        torch.set_flush_denormal(bool(recorded[0]))
        return work()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(in_new_thread).result()
