"""Find the tensors among a module's arguments and results, and measure them without waiting for a GPU."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64

from gradstore.recording.capture import PendingNumber
from gradstore.recording.weight_digests import checksums
from gradstore.runs.observations import DIGEST_BYTES
from gradstore.runtime.forks import no_fork
from gradstore.tensorlogic.statistics import measure
from gradstore.torch import compat, shards
from gradstore.torch.device import measuring
from gradstore.values import frameworks, words

MAX_DEPTH = 8
MAX_LEAVES = 1024
BLAKE3, XXH3 = 0, 1

SCALARS = (int, float, complex, str, bytes, type(None), Enum, np.generic, torch.dtype, torch.device, slice, range)

Measurement = Callable[[], tuple[Any, ...]]
"""Gives the fields of an `Observation` from `spec` on. Calling it may wait for a GPU."""


def leaves_of(value: Any, opens_objects: bool = False, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """What nested containers and dataclasses hold, by paths such as "0.input_ids". A list of scalars is one leaf.

    With `opens_objects`, any other object gives the tensors, arrays and scalars among its attributes, if it has
    a tensor or array.
    """
    items: Any = None
    if isinstance(value, torch.Tensor) or depth == MAX_DEPTH:
        pass
    elif isinstance(value, list | tuple):
        items = None if all(isinstance(each, SCALARS) for each in value) else enumerate(value)
    elif isinstance(value, Mapping):
        items = value.items()
    elif is_dataclass(value) and not isinstance(value, type):
        items = ((name, getattr(value, name, None)) for name in value.__dataclass_fields__)
    elif opens_objects and not is_code(value) and not isinstance(value, SCALARS):
        inside = list(leaves_of(getattr(value, "__dict__", {}), depth < 2, path, depth + 1))
        if any(isinstance(each, torch.Tensor | np.ndarray) for _, each in inside):
            yield from (each for each in inside if isinstance(each[1], (torch.Tensor, np.ndarray, *SCALARS)))
            return
    if items is None:
        yield path, value
    for key, each in items or ():
        yield from leaves_of(each, opens_objects, f"{path}.{key}" if path else str(key), depth + 1)


def is_code(value: Any) -> bool:
    """Unlike `callable`, this is false for a batch that can be called, such as a graph of PyTorch Geometric."""
    return inspect.isroutine(value) or isinstance(value, type | ModuleType | partial | torch.nn.Module)


def tensors_of(value: Any) -> list[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        return [("", value)]
    return [each for each in leaves_of(value) if isinstance(each[1], torch.Tensor)]


def short_digest(data: bytes) -> bytes:
    return xxh3_64(data).digest()


class Measurer:
    """A tensor is usually seen twice, as one module's output and the next one's argument. It is summed only once."""

    def __init__(self) -> None:
        self._statistics: dict[bytes, tuple[float, float, float, bool, int]] = {}

    def clear(self) -> None:
        self._statistics.clear()

    def __call__(self, tensor: Any, is_portable: bool = False) -> Measurement:
        """The digest of a portable measurement is the same on a GPU and on the host, and takes longer on the host."""
        tensor = shards.local(tensor)
        if on_device := measuring.measure({"": tensor}, True):
            largest = _largest_of(tensor)
            return lambda: _fields_from_device(on_device[""], largest)
        with no_fork():
            fields = self._on_host(tensor, is_portable)
        return lambda: fields

    def _on_host(self, tensor: Any, is_portable: bool) -> tuple[Any, ...]:
        source = frameworks.source(tensor)
        assert source
        spec = source.form.arrays[0]
        flat = words.flat_words(source.load()[0], spec)
        if source.form.layout != "dense":
            digest = checksums({"": tensor})[""]
        elif is_portable:
            digest = words.digest(flat, spec)
        else:
            (hasher := xxh3_64(words.digest_header(spec))).update(flat.data)
            digest = hasher.digest()
        if (statistics := self._statistics.get(digest)) is None:
            flat.setflags(write=False)  # or the kernel would be compiled a second time
            found = measure(flat, spec.dtype) if flat.size else (0.0, 0.0, 0.0, 0, 0)
            has_nan = bool(found[4]) and bool(np.isnan(flat.view(spec.dtype.numpy)).any())
            statistics = self._statistics[digest] = (*found[:3], has_nan, found[4])
        return str(spec), digest[:DIGEST_BYTES], BLAKE3 if is_portable else XXH3, *statistics


def _largest_of(tensor: torch.Tensor) -> PendingNumber | None:
    """The maximum, which is NaN if any value is. It tells NaN from the -inf of masked logits; the kernels do not."""
    if not tensor.is_floating_point() or tensor.element_size() == 1:  # `amax` takes neither complex nor float8
        return None
    with compat.without_dispatch_modes():
        return PendingNumber(tensor.detach().amax())


def _fields_from_device(found: Any, largest: PendingNumber | None) -> tuple[Any, ...]:
    nonfinite = found.statistics[4]
    has_nan = bool(nonfinite and largest and math.isnan(largest.item()))
    return str(found.spec), found.digest[:DIGEST_BYTES], BLAKE3, *found.statistics[:3], has_nan, nonfinite
