"""`history`: one tensor through a run, as a lazy array whose first axis is the versions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradstore.analysis.sides import Side
from gradstore.analysis.span import span_of
from gradstore.errors import InvalidInputError, NotFoundError
from gradstore.history.ancestry import onward
from gradstore.history.node import Node
from gradstore.history.revisions import Revision
from gradstore.ipld.link import Link
from gradstore.runtime.cache import ITEM_OVERHEAD_BYTES, Cache
from gradstore.runtime.forks import no_fork
from gradstore.store import Store
from gradstore.tensorlogic.arrays import wide_type
from gradstore.tensorlogic.context import Context
from gradstore.values.dtypes import Array
from gradstore.values.names import suggestion

HELD_BASES = 4


@dataclass(frozen=True, slots=True)
class _Tensor:
    """Which tensor a history follows."""

    context: Context
    where: str
    name: str
    attachment: str | None
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class History:
    """Index it as an array: an integer on the first axis decodes that version, and all else stays lazy.

    `np.asarray` decodes all of it, and iterating one version at a time. Its store must stay open.
    """

    def __init__(self, tensor: _Tensor, steps: Array, links: Array, cuts: tuple[Any, ...] = ()) -> None:
        self._tensor, self._links, self._cuts = tensor, links, cuts
        self.steps = steps
        """The step of each version along the first axis."""
        self.dtype = tensor.dtype
        self.shape = (len(steps), *self._cut(np.broadcast_to(np.False_, tensor.shape)).shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: Any) -> Any:
        first, *rest = (index or (...,)) if isinstance(index, tuple) else (index,)
        if first is ...:
            indexed = sum(each is not None for each in rest)
            first, *rest = rest if indexed >= self.ndim else (slice(None), ..., *rest)
        places = None if first is None or isinstance(first, bool) else np.arange(len(self))[first]
        picks = [
            each for each in (first, *rest) if not isinstance(each, slice) and each is not None and each is not ...
        ]
        if places is None or places.ndim > 1 or (len(picks) > 1 and any(np.ndim(each) for each in picks)):
            raise IndexError("a history takes a list on one axis at a time, and no new axis before its first")
        cuts = (*self._cuts, tuple(rest)) if rest else self._cuts
        chosen = History(self._tensor, self.steps[places.reshape(-1)], self._links[places.reshape(-1)], cuts)
        return chosen if places.ndim else next(iter(chosen))

    def __iter__(self) -> Iterator[Array]:
        return self._decode(range(len(self)), self._cache())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a history is decoded into a new array")
        result = np.empty(self.shape, dtype or self.dtype)
        for place, array in enumerate(self):
            result[place] = array
        return result

    def __repr__(self) -> str:
        return f"<History of {self._tensor.name!r} in {self._tensor.where}: {self.dtype.name}{list(self.shape)}>"

    def _cut(self, array: Array) -> Array:
        for cut in self._cuts:
            array = np.asarray(array[cut])
        return array

    def _cache(self) -> Cache[Array]:
        """Room for the bases of the next delta. The store's cache would fill with versions that are done with."""
        size = math.prod(self._tensor.shape) * self.dtype.itemsize
        return Cache(HELD_BASES * (size + size // 256 + 2 * ITEM_OVERHEAD_BYTES))

    def _decode(self, places: range, cache: Cache[Array]) -> Iterator[Array]:
        tensor = self._tensor
        for place in places:
            with no_fork():
                node = Node(tensor.context.database, Link(self._links[place].tobytes()))
                side = Side(tensor.context, node, f"{tensor.where}@{node.step}", tensor.attachment)
                whole = side.load([tensor.name], cache)[tensor.name]
            yield self._cut(whole).astype(self.dtype, copy=bool(self._cuts))


def history(
    store: Store,
    revision: Revision,
    name: str = "",
    *,
    start: int | None = None,
    stop: int | None = None,
    attachment: str | None = None,
) -> History:
    """The tensor `name` in each version with `start <= step < stop` that has it, oldest first. Nothing is decoded yet.

    A recorded run's first version has no gradients, so its history begins at step 1; `.steps` tells.
    """
    if not isinstance(name, str):
        raise InvalidInputError(f"a tensor's name is a string, not {name!r:.80}")
    span = span_of(store, revision, start, stop)
    steps, links = np.empty(span.head.height + 1 - span.height, np.int64), bytearray()
    count, tensor = 0, None
    with no_fork():
        for node in onward(span.head, span.height):
            if found := _tensor_at(span.context, node, span.where, name, attachment):
                tensor = _common(tensor or found, found, node.step)
                steps[count], count = node.step, count + 1
                links += node.link.binary
        tensor = tensor or _tensor_at(span.context, span.head, span.where, name, attachment)
        if not tensor:
            names = span.head.content(attachment, span.where).schema.tensors
            hint = suggestion(name, names) or (f"; it has {next(iter(names))!r}, for one" if names else "")
            raise NotFoundError(f"{span.where} has no tensor {name!r}{hint}")
    return History(tensor, steps[:count], np.frombuffer(links, f"V{len(span.head.link.binary)}"))


def _tensor_at(context: Context, node: Node, where: str, name: str, attachment: str | None) -> _Tensor | None:
    content = node.value if attachment is None else node.attachments.get(attachment)
    if not content or name not in content.schema.tensors:
        return None
    form = content.schema.tensors[name].form
    dtype = np.dtype(np.float32) if form.layout == "affine" else form.dtype.numpy
    return _Tensor(context, where, name, attachment, form.shape, dtype)


def _common(so_far: _Tensor, found: _Tensor, step: int) -> _Tensor:
    if found.shape != so_far.shape:
        raise InvalidInputError(
            f"{found.name!r} changes its shape from {list(so_far.shape)} to {list(found.shape)} at step {step} of "
            f"{found.where}; choose one part with start= or stop="
        )
    return so_far if found.dtype == so_far.dtype else replace(so_far, dtype=wide_type([so_far.dtype, found.dtype]))


class BlockReader:
    """Decodes stretches of one history for `einsum`, keeping the bases from one to the next."""

    def __init__(self, source: History) -> None:
        self._source, self._cache = source, source._cache()
        self._held: tuple[slice, Array] | None = None
        self.version_bytes = math.prod(source.shape[1:]) * source.dtype.itemsize
        store_cache = source._tensor.context.cache
        self.spare_bytes = store_cache.limit - store_cache.size
        """What the store's cache is allowed, and does not use."""

    def read(self, stretch: slice) -> Array:
        if not self._held or self._held[0] != stretch:
            self._held = None
            places = range(len(self._source))[stretch]
            arrays = self._source._decode(places, self._cache)
            if len(places) == 1:
                block = next(arrays)[None]
            else:
                block = np.empty((len(places), *self._source.shape[1:]), self._source.dtype)
                for place, array in enumerate(arrays):
                    block[place] = array
            self._held = stretch, block
        return self._held[1]
