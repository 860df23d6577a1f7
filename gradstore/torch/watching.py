"""Tell quickly that most of a model is unchanged, so that a step stays cheap even with thousands of idle tensors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress, count, filterfalse, starmap
from operator import attrgetter, eq, ne
from typing import Any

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


class TensorWatch(Watch):
    """It knows a small, contiguous tensor on the host, or a dict of those. Any other value may always have changed.

    Every byte is read each time, since no counter sees every write. But the usual path to a tensor's memory costs far
    more than hashing a few kilobytes, so its result is kept for as long as the tensor stays where it is. Each tensor
    has a row in a few lists, so that built-in loops do the work.
    """

    def __init__(self) -> None:
        self._clear()

    def _clear(self) -> None:
        self._rows: dict[str, range] = {}
        self._dict_keys: dict[str, tuple[Any, ...]] = {}
        self._names: list[str] = []
        self._places: list[int | None] = []
        self._checksums: list[int] = []
        self._memory: list[memoryview | bytes] = []
        """It may be read only while the place is unchanged. It keeps each storage alive, so no other gets its place."""

    def suspects(self, values: Mapping[str, Any]) -> dict[str, Any]:
        try:
            places = self._read_places(values)
        except (KeyError, TypeError, RuntimeError):  # a value has gone, or is no longer the kind that is watched
            self._clear()
            return dict(values)
        for row in list(compress(count(), map(ne, places, self._places))):
            self._places[row], self._memory[row], self._checksums[row] = None, b"", -1
        changed = set(compress(self._names, map(ne, map(xxh3_64_intdigest, self._memory), self._checksums)))
        if len(values) > len(self._rows):
            changed.update(filterfalse(self._rows.__contains__, values))
        return {name: values[name] for name in filter(changed.__contains__, values)} if changed else {}

    def _read_places(self, values: Mapping[str, Any]) -> list[int]:
        watched = list(map(values.__getitem__, self._rows))
        if not self._dict_keys:
            return _places_of(watched)
        if not all(map(eq, map(tuple, map(dict.keys, watched)), self._dict_keys.values())):
            raise KeyError("a dict has other keys")
        return _places_of(list(chain.from_iterable(map(dict.values, watched))))

    def remember(self, values: Mapping[str, Any], suspects: Mapping[str, Any]) -> None:
        if not all(map(values.__contains__, self._rows)) or not all(starmap(self._update, suspects.items())):
            self._clear()
            for name, value in values.items():
                self._update(name, value)

    def _update(self, name: str, value: Any) -> bool:
        """False if the value no longer fits its rows. The first value decides whether tensors or dicts are watched."""
        keys, tensors = (tuple(value), list(value.values())) if type(value) is dict else (None, [value])
        rows, is_same_kind = self._rows.get(name), not self._rows or bool(keys) == bool(self._dict_keys)
        if rows and keys != self._dict_keys.get(name):
            return False
        if not (tensors and is_same_kind and all(map(_is_watchable, tensors))):
            return not rows
        if not rows:
            rows = self._rows[name] = range(len(self._names), len(self._names) + len(tensors))
            self._dict_keys |= {name: keys} if keys else {}
            self._names += [name] * len(rows)
            self._places += [None] * len(rows)
            self._memory += [b""] * len(rows)
            self._checksums += [-1] * len(rows)
        for row, tensor, place in zip(rows, tensors, _places_of(tensors), strict=True):
            if place != self._places[row]:
                self._places[row], self._memory[row] = place, pytorch.source(tensor).load()[0].data
            self._checksums[row] = xxh3_64_intdigest(self._memory[row])
        return True


def _is_watchable(value: Any) -> bool:
    if type(value) not in _TENSORS or not value.is_cpu or value.numel() * value.element_size() >= LARGE_BYTES:
        return False
    return bool(pytorch.dense_spec(value)) and pytorch.is_flat(value) and not value.is_complex()


def _places_of(tensors: list[Any]) -> list[int]:
    """For each tensor, a hash of where and how it lies in memory."""
    if not _TENSORS.issuperset(map(type, tensors)):
        raise TypeError("not an ordinary tensor")
    readers = torch.Tensor.data_ptr, attrgetter("shape", "dtype"), torch.Tensor.is_contiguous
    return list(map(hash, zip(*(map(read, tensors) for read in readers), strict=True)))
