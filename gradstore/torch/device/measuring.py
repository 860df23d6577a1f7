"""Hash GPU tensors in batches with the Triton kernels, after checking the kernels against the host's results."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import torch

from gradstore.codecs import tiles
from gradstore.recording.capture import Measured
from gradstore.recording.weight_digests import sampled
from gradstore.runtime.lazy import PendingMapping
from gradstore.runtime.mutex import Mutex
from gradstore.tensorlogic.statistics import measure_all
from gradstore.torch import compat
from gradstore.values import pytorch, words
from gradstore.values.dtypes import DType, Spec

DEVICE_TYPES = {"cuda"}
"""The device types that the kernels run on. Tests set it to the CPU, with Triton's interpreter."""
BATCH_BYTES = 1 << 30
"""The most tensor bytes in one launch. The launch needs 1/32 of that as scratch memory."""
COPIED_BYTES = 64 << 20
"""The most bytes that one launch may use for contiguous copies of non-contiguous tensors."""

_Named = dict[str, tuple[torch.Tensor, Spec]]


def measure(leaves: Mapping[str, Any], with_statistics: bool) -> Mapping[str, Measured]:
    """The `Measure` for PyTorch. It hashes dense GPU tensors, and leaves everything else to the host."""
    groups: dict[tuple[torch.device, DType], _Named] = defaultdict(dict)
    for name, leaf in leaves.items():
        if isinstance(leaf, torch.Tensor) and leaf.device.type in DEVICE_TYPES and (spec := pytorch.dense_spec(leaf)):
            groups[leaf.device, spec.dtype][name] = leaf, spec
    if not groups:
        return {}
    names: list[str] = []
    waits = []
    # A tape would trace these operators, and selective checkpointing would give their results to the recomputation.
    with compat.without_dispatch_modes():
        for (device, dtype), named in groups.items():
            for batch in _batches(named) if _self_check.passes(device, dtype) else ():
                with suppress(torch.OutOfMemoryError):  # then the host hashes this batch, which needs no GPU memory
                    waits.append(_launch(list(batch.values()), with_statistics))
                    names += batch
    return PendingMapping(names, lambda: dict(zip(names, chain.from_iterable(wait() for wait in waits), strict=True)))


def _batches(named: _Named) -> Iterator[_Named]:
    batch: _Named = {}
    total = copied = 0
    for name, (tensor, _) in named.items():
        size = tensor.nbytes
        to_copy = 0 if pytorch.is_flat(tensor) else size
        if batch and (total + size > BATCH_BYTES or (to_copy and copied + to_copy > COPIED_BYTES)):
            yield batch
            batch, total, copied = {}, 0, 0
        batch[name], total, copied = named[name], total + size, copied + to_copy
    yield batch


def _launch(batch: list[tuple[torch.Tensor, Spec]], with_statistics: bool) -> Callable[[], list[Measured]]:
    from gradstore.torch.device.launching import launch  # imports Triton, which may be absent

    tensors = [tensor if pytorch.is_flat(tensor) else pytorch.flat_bytes(tensor) for tensor, _ in batch]
    return launch(tensors, tuple(spec for _, spec in batch), with_statistics)


class _SelfCheck:
    """Tests the kernels once for each device and dtype. After one failure they are never used again."""

    def __init__(self) -> None:
        self._lock = Mutex()
        self._passed: set[tuple[torch.device, DType]] = set()
        self._has_failed = False

    def passes(self, device: torch.device, dtype: DType) -> bool:
        with self._lock:
            if not self._has_failed and (device, dtype) not in self._passed:
                try:
                    _compare_with_host(device, dtype)
                    self._passed.add((device, dtype))
                except torch.OutOfMemoryError:
                    return False
                except Exception as error:  # Triton has no common base class for compiler and driver errors
                    self._has_failed = True
                    cause = f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"
                    warnings.warn(
                        f"gradstore cannot hash on {device} ({cause}), so it copies the tensors to the host. The "
                        "digests are the same, but each step is slower. The kernels need Triton 3.6 or later, a C "
                        "compiler, and a writable TRITON_CACHE_DIR",
                        stacklevel=1,
                    )
            return not self._has_failed


_self_check = _SelfCheck()


def _compare_with_host(device: torch.device, dtype: DType) -> None:
    """Use random bits, which include NaNs and denormals, in unaligned tensors of 1 block, 2 chunks and 2 parts."""
    lengths = (1, 1024 // dtype.itemsize, 33_001)
    data = np.random.default_rng(0).integers(
        2 if dtype.name == "bool" else 256, size=(1 + sum(lengths)) * dtype.itemsize, dtype=np.uint8
    )
    data[1000:1100] = 0
    tensors = torch.from_numpy(data).to(device).view(getattr(torch, dtype.name)).split([1, *lengths])[1:]
    batch = [(tensor, Spec(dtype, tuple(tensor.shape))) for tensor in tensors]
    for (tensor, spec), found in zip(batch, _launch(batch, True)(), strict=True):
        matrix = tiles.as_matrix(pytorch.source(tensor).load()[0], spec)
        if (found.digest, found.samples) != (words.digest(matrix, spec), sampled(matrix, spec)):
            raise ArithmeticError(f"the digest of a {spec} differs from the host's")
        expected = measure_all(matrix, spec)
        tolerances = (1e-9 * expected.max_abs,) * 3 + (0, 0)
        pairs = zip(found.statistics or (), expected[:5], tolerances, strict=True)
        if not all(math.isclose(ours, theirs, abs_tol=tolerance) for ours, theirs, tolerance in pairs):
            raise ArithmeticError(f"the statistics of a {spec} differ from the host's")
