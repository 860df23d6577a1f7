"""One stored value as the analyses see it: what its nodes say of each leaf, and its tensors on demand."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from gradstore.errors import NoPayloadError
from gradstore.history.content import Summary
from gradstore.history.node import Node
from gradstore.history.payload import Loss
from gradstore.ipld import dagcbor
from gradstore.runtime.cache import Cache
from gradstore.runtime.forks import no_fork
from gradstore.tensorlogic.context import Context
from gradstore.tensorlogic.get import Request, get
from gradstore.values import scalars
from gradstore.values.dtypes import Array, Spec
from gradstore.values.tree import flatten

BATCH_BYTES = 32 << 20


class Side:
    """A version's own value, or one of its attachments."""

    def __init__(self, context: Context, node: Node, where: str, attachment: str | None = None) -> None:
        self.context, self.node, self.where, self._attachment = context, node, where, attachment
        self.content = node.content(attachment, where)
        self.tensors = self.content.schema.tensors
        self.names = self.content.schema.names

    def identity(self, name: str) -> object:
        """Equal for two leaves just when what was put is equal, bit for bit."""
        if name not in self.tensors:
            return dagcbor.encode(scalars.encode(self.scalar(name)))
        form, arrays = self.tensors[name]
        return form, [self.content.summaries[array].digest for array in arrays]

    def scalar(self, name: str) -> Any:
        return self.content.scalars[self.content.schema.scalars[name]]

    def spec(self, name: str) -> Spec:
        """Of the dense tensor."""
        form = self.tensors[name].form
        return Spec(form.dtype, form.shape)

    def shape(self, name: str) -> tuple[int, ...] | None:
        """None for a scalar."""
        return self.tensors[name].form.shape if name in self.tensors else None

    def loss(self, name: str) -> Loss | None:
        """None unless the tensor decodes to other values than were put."""
        loss = self.content.entry(self.tensors[name].arrays[0]).loss if name in self.tensors else None
        return loss if loss and loss.digest != self.summary(name).digest else None

    def summary(self, name: str) -> Summary:
        return self.content.summaries[self.tensors[name].arrays[0]]

    def load(self, names: Iterable[str], cache: Cache[Array] | None = None) -> dict[str, Array]:
        """Decode tensors, densely. `cache` takes the place of the store's."""
        ordered = sorted(set(names), key=lambda name: self.tensors[name].arrays[0])
        if not ordered:
            return {}
        context = self.context if cache is None else replace(self.context, cache=cache)
        with no_fork():
            tree = get(context, self.node, self.where, Request(ordered, self._attachment, "numpy", None))
        return {name: source.load()[0] for name, source in zip(ordered, flatten(tree).tensors, strict=True)}

    def batches(self, names: Sequence[str], limit: int = BATCH_BYTES) -> Iterator[list[str]]:
        """Groups of tensors to decode together: many small ones, or a single large one."""
        batch, size = list[str](), 0
        for name in names:
            if batch and size + self.spec(name).nbytes > limit:
                yield batch
                batch, size = [], 0
            batch.append(name)
            size += self.spec(name).nbytes
        if batch:
            yield batch


def load_pairs(a: Side, b: Side, names: Sequence[str]) -> Iterator[tuple[str, Array, Array]]:
    """Each tensor of both sides, a few at a time. Those that have no payload on either side are left out."""
    for batch in a.batches(names):
        try:
            ours, theirs = a.load(batch), b.load(batch)
        except NoPayloadError:
            for name in batch if len(batch) > 1 else ():
                yield from load_pairs(a, b, [name])
            continue
        for name in batch:
            yield name, ours.pop(name), theirs.pop(name)
