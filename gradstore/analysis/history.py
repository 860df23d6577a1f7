"""`history`: one tensor through a run, as a lazy array whose first axis is the versions."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gradstore.analysis.arguments import Span, span_of
from gradstore.analysis.stored_value import StoredValue
from gradstore.errors import InvalidInputError, NotFoundError
from gradstore.history.ancestry import onward
from gradstore.history.node import Node
from gradstore.history.revisions import Revision
from gradstore.ipld.link import Link
from gradstore.runtime.cache import ITEM_OVERHEAD_BYTES, Cache
from gradstore.runtime.forks import no_fork
from gradstore.store import Store
from gradstore.tensorlogic.arrays import wide_type
from gradstore.values.dtypes import Array
from gradstore.values.names import suggestion

CACHED_BASES = 4


class _Tensor(NamedTuple):
    """The tensor that a `History` follows, before any indexing."""

    span: Span
    name: str
    attachment: str | None
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class History:
    """A lazy array of one tensor's versions. `steps` has the step of each version along the first axis.

    An integer index on the first axis decodes that version, and any other index gives a new `History`. Iterating
    decodes one version at a time, and `np.asarray` decodes all of them. The store must stay open.
    """

    def __init__(self, tensor: _Tensor, steps: Array, links: Array, indices: tuple[Any, ...] = ()) -> None:
        self._tensor, self._links, self._indices = tensor, links, indices
        self.steps, self.dtype = steps, tensor.dtype
        self.shape = (len(steps), *self._apply_indices(np.broadcast_to(np.False_, tensor.shape)).shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: Any) -> Any:
        first, *rest = (index or (...,)) if isinstance(index, tuple) else (index,)
        if first is ...:
            indexed_axes = sum(each is not None for each in rest)
            first, *rest = rest if indexed_axes >= self.ndim else (slice(None), ..., *rest)
        rows = None if first is None or isinstance(first, bool) else np.arange(len(self))[first]
        advanced = [i for i in (first, *rest) if not isinstance(i, slice) and i is not None and i is not ...]
        if rows is None or rows.ndim > 1 or (len(advanced) > 1 and any(np.ndim(each) for each in advanced)):
            raise IndexError("a history takes a list index on one axis at a time, and no new axis before the first")
        indices = (*self._indices, tuple(rest)) if rest else self._indices
        selected = History(self._tensor, self.steps[rows.reshape(-1)], self._links[rows.reshape(-1)], indices)
        return selected if rows.ndim else next(iter(selected))

    def __iter__(self) -> Iterator[Array]:
        return self._decode(range(len(self)), self._new_cache())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a history is always decoded into a new array, so copy=False is impossible")
        return self._stack(range(len(self)), self._new_cache(), dtype or self.dtype)

    def __repr__(self) -> str:
        return f"<History of {self._tensor.name!r} in {self._tensor.span.where}: {self.dtype.name}{list(self.shape)}>"

    def _apply_indices(self, array: Array) -> Array:
        for index in self._indices:
            array = np.asarray(array[index])
        return array

    def _new_cache(self) -> Cache[Array]:
        """A small cache for the bases of the next delta. The store's cache would fill up with finished versions."""
        size = math.prod(self._tensor.shape) * self.dtype.itemsize
        return Cache(CACHED_BASES * (size + size // 256 + 2 * ITEM_OVERHEAD_BYTES))

    def _decode(self, rows: range, cache: Cache[Array]) -> Iterator[Array]:
        span, name, attachment, *_ = self._tensor
        for row in rows:
            with no_fork():
                node = Node(span.context.database, Link(self._links[row].tobytes()))
                value = StoredValue(span.context, node, f"{span.where}@{node.step}", attachment)
            array = value.load([name], cache)[name]
            yield self._apply_indices(array).astype(self.dtype, copy=bool(self._indices))

    def _stack(self, rows: range, cache: Cache[Array], dtype: Any) -> Array:
        result = np.empty((len(rows), *self.shape[1:]), dtype)
        for index, array in enumerate(self._decode(rows, cache)):
            result[index] = array
        return result


def history(
    store: Store,
    revision: Revision,
    name: str = "",
    *,
    start: int | None = None,
    stop: int | None = None,
    attachment: str | None = None,
) -> History:
    """Return a lazy array of the tensor `name` in the versions with `start <= step < stop`, oldest first.

    Versions that lack the tensor, such as step 0 of a recorded run, are skipped; `.steps` lists the rest. `attachment`
    reads the tensor from that attachment. Raises NotFoundError if no version has the tensor, and InvalidInputError if
    its shape changes.

        np.asarray(tl.history(store, "run", "fc.weight")[-10:, 0])  # row 0 of the last ten gradients
    """
    if not isinstance(name, str):
        raise InvalidInputError(f"a tensor's name is a string, not {name!r:.80}")
    span = span_of(store, revision, start, stop)
    steps, links = np.empty(span.head.height + 1 - span.height, np.int64), bytearray()
    count, tensor = 0, None
    with no_fork():
        for node in onward(span.head, span.height):
            if found := _find_tensor(span, node, name, attachment):
                tensor = _unify(tensor or found, found, node.step)
                steps[count], count = node.step, count + 1
                links += node.link.binary
        tensor = tensor or _find_tensor(span, span.head, name, attachment)
        if not tensor:
            names = span.head.content(attachment, span.where).schema.tensors
            hint = suggestion(name, names) or (f"; its tensors include {next(iter(names))!r}" if names else "")
            raise NotFoundError(f"{span.where} has no tensor {name!r}{hint}")
    return History(tensor, steps[:count], np.frombuffer(links, f"V{len(span.head.link.binary)}"))


def _find_tensor(span: Span, node: Node, name: str, attachment: str | None) -> _Tensor | None:
    content = node.value if attachment is None else node.attachments.get(attachment)
    if not content or name not in content.schema.tensors:
        return None
    form = content.schema.tensors[name].form
    dtype = np.dtype(np.float32) if form.layout == "affine" else form.dtype.numpy
    return _Tensor(span, name, attachment, form.shape, dtype)


def _unify(earlier: _Tensor, found: _Tensor, step: int) -> _Tensor:
    """A tensor whose dtype changes during the run is widened to float64 or complex128."""
    if found.shape != earlier.shape:
        raise InvalidInputError(
            f"{found.name!r} changes its shape from {list(earlier.shape)} to {list(found.shape)} at step {step} of "
            f"{found.span.where}; select the steps with one shape by start= or stop="
        )
    return earlier if found.dtype == earlier.dtype else earlier._replace(dtype=wide_type([earlier.dtype, found.dtype]))


class BlockReader:
    """Decodes blocks of consecutive versions for `einsum`. It keeps the latest block, and the bases for the next."""

    def __init__(self, source: History) -> None:
        self._source, self._cache = source, source._new_cache()
        self._latest: tuple[slice, Array] | None = None
        self.version_bytes = math.prod(source.shape[1:]) * source.dtype.itemsize
        store_cache = source._tensor.span.context.cache
        self.free_cache_bytes = store_cache.limit - store_cache.size

    def read(self, versions: slice) -> Array:
        if not self._latest or self._latest[0] != versions:
            self._latest = None  # free the old block before decoding the new one
            rows = range(len(self._source))[versions]
            if len(rows) == 1:  # a single version may be large, so avoid the copy
                self._latest = versions, next(self._source._decode(rows, self._cache))[None]
            else:
                self._latest = versions, self._source._stack(rows, self._cache, self._source.dtype)
        return self._latest[1]
