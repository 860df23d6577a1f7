"""Read one stored value: the digests and statistics of its leaves, and its tensors on demand."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from gradstore.errors import NoPayloadError, UntrustedTapeError
from gradstore.history.content import Summary
from gradstore.history.node import Node
from gradstore.history.payload import Loss
from gradstore.ipld import dagcbor
from gradstore.runtime.cache import Cache
from gradstore.runtime.forks import no_fork
from gradstore.tensorlogic.context import Context
from gradstore.tensorlogic.get import Request, get, trusted_resolver
from gradstore.values import scalars
from gradstore.values.dtypes import Array, Spec
from gradstore.values.tree import flatten

BATCH_BYTES = 32 << 20


class StoredValue:
    """A version's own value, or one of its attachments. `names` has all leaves, and `tensors` only the tensors."""

    def __init__(self, context: Context, node: Node, where: str, attachment: str | None = None) -> None:
        self._context, self._node, self.where, self._attachment = context, node, where, attachment
        self.content = node.content(attachment, where)
        self.tensors = self.content.schema.tensors
        self.names = self.content.schema.names

    def check_trust(self) -> None:
        """Raise if the value is kept as a tape that this handle may not run."""
        if self._attachment is None and self._node.tape_attachments and not self._node.is_expired():
            trusted_resolver(self._context, self.where)

    def identity(self, name: str) -> object:
        """A key that is equal for two leaves exactly when the same bits were put."""
        if name not in self.tensors:
            return dagcbor.encode(scalars.encode(self.scalar(name)))
        form, arrays = self.tensors[name]
        return form, [self.content.summaries[array].digest for array in arrays]

    def scalar(self, name: str) -> Any:
        """None if there is no scalar of that name."""
        index = self.content.schema.scalars.get(name)
        return None if index is None else self.content.scalars[index]

    def spec(self, name: str) -> Spec:
        """The tensor's dtype and dense shape."""
        form = self.tensors[name].form
        return Spec(form.dtype, form.shape)

    def shape(self, name: str) -> tuple[int, ...] | None:
        """None for a scalar."""
        return self.tensors[name].form.shape if name in self.tensors else None

    def loss(self, name: str) -> Loss | None:
        """The error of a lossy codec, or None if the leaf decodes to exactly what was put."""
        loss = self.content.entry(self.tensors[name].arrays[0]).loss if name in self.tensors else None
        return loss if loss and loss.digest != self.summary(name).digest else None

    def summary(self, name: str) -> Summary:
        return self.content.summaries[self.tensors[name].arrays[0]]

    def load(self, names: Iterable[str], cache: Cache[Array] | None = None) -> dict[str, Array]:
        """Decode tensors to dense NumPy arrays. `cache` is used instead of the store's cache."""
        ordered = sorted(set(names), key=lambda name: self.tensors[name].arrays[0])
        if not ordered:
            return {}
        context = self._context if cache is None else replace(self._context, cache=cache)
        with no_fork():
            tree = get(context, self._node, self.where, Request(ordered, self._attachment, "numpy", None))
        return {name: source.load()[0] for name, source in zip(ordered, flatten(tree).tensors, strict=True)}

    def batches(self, names: Iterable[str], max_bytes: int = BATCH_BYTES) -> Iterator[list[str]]:
        """Group tensors to be decoded together. A tensor larger than `max_bytes` gets a batch of its own."""
        batch, size = list[str](), 0
        for name in names:
            if batch and size + self.spec(name).nbytes > max_bytes:
                yield batch
                batch, size = [], 0
            batch.append(name)
            size += self.spec(name).nbytes
        if batch:
            yield batch


def load_all(values: Sequence[StoredValue], names: Iterable[str]) -> Iterator[tuple[str, list[Array]]]:
    """Decode each tensor from all the values, in batches. Skips a tensor if any of them has no payload for it."""
    for batch in values[0].batches(names):
        try:
            loaded = [each.load(batch) for each in values]
        except UntrustedTapeError:
            return
        except NoPayloadError:
            for name in batch if len(batch) > 1 else ():
                yield from load_all(values, [name])
            continue
        for name in batch:
            yield name, [each.pop(name) for each in loaded]
