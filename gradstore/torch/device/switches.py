"""The process-wide switches that change results on a GPU: read them while recording, and set them for a replay."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from gradstore.errors import parsing

DETERMINISTIC = "deterministic algorithms"

_matmul, _cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
# PyTorch 2.9 replaced `allow_tf32`, and reading that raises once a program has used its successor.
_TF32: dict[str, tuple[Any, str]] = (
    {"matmul precision": (_matmul, "fp32_precision"), "convolution precision": (_cudnn.conv, "fp32_precision")}
    if hasattr(_cudnn, "conv")
    else {"matmul tf32": (_matmul, "allow_tf32"), "convolution tf32": (_cudnn, "allow_tf32")}
)
_ATTRIBUTES = _TF32 | {
    "deterministic convolutions": (_cudnn, "deterministic"),
    "bfloat16 reductions": (_matmul, "allow_bf16_reduced_precision_reduction"),
    "float16 reductions": (_matmul, "allow_fp16_reduced_precision_reduction"),
}


def read() -> dict[str, Any]:
    mode = torch.get_deterministic_debug_mode()  # 0 is off, 1 warns of nondeterministic algorithms, 2 refuses them
    return {DETERMINISTIC: mode} | {name: getattr(*attribute) for name, attribute in _ATTRIBUTES.items()}


@contextmanager
def set_to(recorded: Mapping[str, Any]) -> Iterator[None]:
    """Set the recorded switches within a `with` block, ignoring those that this version of PyTorch lacks."""
    before = read() if recorded else {}
    changed = [name for name, value in before.items() if recorded.get(name, value) != value]
    try:
        with parsing("a recorded switch of PyTorch"):
            for name in changed:
                _set(name, recorded[name])
        yield
    finally:
        for name in changed:
            _set(name, before[name])


def _set(name: str, value: Any) -> None:
    if name == DETERMINISTIC:
        torch.set_deterministic_debug_mode(value)
    else:
        owner, attribute = _ATTRIBUTES[name]
        setattr(owner, attribute, value)
