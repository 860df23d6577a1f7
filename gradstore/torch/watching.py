"""Tell quickly that most of a model is unchanged, so that a step stays cheap even with thousands of idle tensors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import nn
from xxhash import xxh3_64_intdigest

from gradstore.recording.loop import Watch
from gradstore.runtime.workers import LARGE_BYTES
from gradstore.torch import compat
from gradstore.values import pytorch

_TENSORS = frozenset({torch.Tensor, nn.Parameter})


class Structure:
    """Which modules and tensors a model has, which of those the optimizers have, and where the tensors are."""

    def __init__(self, model: nn.Module, tensors: list[torch.Tensor], optimizers: Sequence[Any]) -> None:
        self._modules, self._tensors = list(model.modules()), tensors
        self._members = [each for own in compat.registries_of(self._modules) for each in own.values()]
        self._parts = list(self._read(optimizers))  # these hold ids, which are unique while `_members` lives

    def has_registered(self, values: Iterable[Any]) -> bool:
        return set(map(id, self._members)).issuperset(map(id, values))

    def is_unchanged(self, optimizers: Sequence[Any]) -> bool:
        return all(now == before for now, before in zip(self._read(optimizers), self._parts, strict=True))

    def _read(self, optimizers: Sequence[Any]) -> Iterator[list[Any]]:
        registries = compat.registries_of(self._modules)
        yield list(map(len, registries))
        filled = list(filter(None, registries))
        yield list(chain.from_iterable(filled))
        yield list(map(id, chain.from_iterable(map(dict.values, filled))))
        yield [(id(each), [list(map(id, group["params"])) for group in each.param_groups]) for each in optimizers]
        for read in (type, attrgetter("device"), attrgetter("requires_grad"), torch.Tensor.stride):
            yield list(map(read, self._tensors))


class _Seen(NamedTuple):
    place: int | None
    checksum: int
    memory: tuple[memoryview, ...]
    """It may be read only while `place` is unchanged. It keeps the storages alive, so no other can take their place."""


class TensorWatch(Watch):
    """It knows a small, contiguous tensor on the host, or a dict of those. Any other value may always have changed.

    Every byte is read each time, since no counter sees every write. But the usual path to a tensor's memory costs far
    more than hashing a few kilobytes, so its result is kept for as long as the tensor stays where it is.
    """

    def __init__(self) -> None:
        self._seen: dict[str, _Seen] = {}

    def suspects(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: value
            for (name, value), seen in zip(values.items(), map(self._seen.get, values), strict=True)
            if not seen or seen.place != _place_of(value) or seen.checksum != _checksum(seen.memory)
        }

    def remember(self, values: Mapping[str, Any], suspects: Mapping[str, Any]) -> None:
        for name, value in suspects.items():
            seen, tensors = self._seen.pop(name, None), value.values() if type(value) is dict else [value]
            if seen and seen.place == _place_of(value):
                self._seen[name] = _Seen(seen.place, _checksum(seen.memory), seen.memory)
            elif all(map(_is_watchable, tensors)):
                memory = tuple(pytorch.source(each).load()[0].data for each in tensors)
                self._seen[name] = _Seen(_place_of(value), _checksum(memory), memory)
        for name in self._seen.keys() - values.keys():
            del self._seen[name]


def _is_watchable(value: Any) -> bool:
    if type(value) not in _TENSORS or not value.is_cpu or value.numel() * value.element_size() >= LARGE_BYTES:
        return False
    return bool(pytorch.dense_spec(value)) and pytorch.is_flat(value) and not value.is_complex()


def _checksum(memory: tuple[memoryview, ...]) -> int:
    return xxh3_64_intdigest(b"".join(memory))


def _place_of(value: Any) -> int | None:
    """A hash of where and how the tensors lie in memory. None if they are not the kind that is watched."""
    try:
        if type(value) in _TENSORS:
            return hash((value.data_ptr(), value.shape, value.dtype, value.is_contiguous()))
        if type(value) is dict and _TENSORS.issuperset(map(type, value.values())):
            return hash((*value, *[(t.data_ptr(), t.shape, t.dtype, t.is_contiguous()) for t in value.values()]))
    except RuntimeError:  # it has become sparse, for example
        pass
    return None
