"""Plans: for each tensor that is asked for, the chunks, bases and codecs that rebuild it."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any

from gradstore.blocks.database import Database
from gradstore.codecs.registry import stored_codec
from gradstore.codecs.tiles import grid
from gradstore.errors import CorruptError
from gradstore.history.content import Content
from gradstore.history.payload import Chunk, Entry
from gradstore.runtime.lazy import lazy
from gradstore.values.dtypes import Spec
from gradstore.values.forms import Form


class Operation:
    """Decode one array: apply `codec` to `chunks` and to the results of the operations below it.

    Bases are followed only as far as needed, since the cache often holds the nearest.
    """

    def __init__(self, database: Database, spec: Spec, entry: Entry) -> None:
        self._database = database
        self.spec = spec
        self.entry = entry
        self.codec = stored_codec(entry.codec)

    @lazy
    def chunks(self) -> list[Chunk]:
        chunks, tiles = self.entry.read_chunks(self._database), len(grid(self.spec))
        if len(chunks) != tiles:
            raise CorruptError(f"an array of {self.spec} has {len(chunks)} chunks for its {tiles} tiles")
        return chunks

    @lazy
    def base(self) -> "Operation | None":
        if not self.entry.base:
            return None
        entry = Entry.from_node(self._database.node(self.entry.base))
        if entry.cost >= self.entry.cost or entry.chunks is None:  # falling costs bound the chain's length
            raise CorruptError(f"block {self.entry.base} cannot be a base")
        return Operation(self._database, self.spec, entry)

    def key(self, tile: int) -> Hashable:
        return tile_key(self.spec, self.entry, tile, self.chunks[tile])


def tile_key(spec: Spec, entry: Entry, tile: int, chunk: Chunk) -> Hashable:
    """All that a decoded tile depends on, so that a cached one is never taken for another."""
    return spec.dtype.name, spec.shape, entry.codec, entry.base, tile, chunk


@dataclass(frozen=True, slots=True)
class Plan:
    """How to rebuild some leaves of one stored value."""

    tensors: dict[str, tuple[Form, list[Operation]]]
    scalars: dict[str, Any]

    def without_payload(self) -> list[str]:
        return [name for name, (_, operations) in self.tensors.items() if not operations[0].codec.has_payload]


def make_plan(database: Database, content: Content, names: Collection[str] | None = None) -> Plan:
    """The plan for the leaves in `names`, or for all. It reads no chunk, and only the entries that it needs."""
    plan, schema = Plan({}, {}), content.schema
    for name, leaf in schema.leaves.items():
        if names is not None and name not in names:
            continue
        if leaf.form:
            arrays = schema.tensors[name][1]
            plan.tensors[name] = leaf.form, [Operation(database, schema.arrays[at], content.entry(at)) for at in arrays]
        else:
            plan.scalars[name] = content.scalars[leaf.index]
    return plan
