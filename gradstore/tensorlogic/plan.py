"""Plans: for each tensor that is asked for, the chunks, bases and codecs that rebuild it."""

import math
from collections.abc import Container, Hashable

from gradstore.blocks.database import Database
from gradstore.codecs.base import SharedPredictor, TileCodec
from gradstore.codecs.registry import stored_codec
from gradstore.codecs.tiles import grid
from gradstore.errors import CorruptError
from gradstore.history.content import Content
from gradstore.history.payload import Chunk, Entry
from gradstore.runtime.lazy import Once, lazy
from gradstore.values.dtypes import Spec


class Operation:
    """Decode one array: apply `codec` to `chunks` and to the decoded bases.

    The chain of bases is read lazily, since the cache often holds the nearest base.
    """

    def __init__(self, database: Database, spec: Spec, entry: Entry) -> None:
        self._database = database
        self.spec = spec
        self.grid = grid(spec)
        self.entry = entry
        self.codec = stored_codec(entry.codec)
        self.is_tiled = isinstance(self.codec, TileCodec)
        """True for an exact codec. A lossy codec's chunks are not tiles, but consecutive pieces of one payload."""
        self.predictor: Once[SharedPredictor] = Once()

    @property
    def tile_codec(self) -> TileCodec:
        assert isinstance(self.codec, TileCodec)
        return self.codec

    @lazy
    def chunks(self) -> list[Chunk]:
        chunks, tiles = self.entry.read_chunks(self._database), self.grid.count
        if self.is_tiled and len(chunks) < tiles:
            raise CorruptError(f"an array of {self.spec} has {len(chunks)} chunks for its {tiles} tiles")
        return chunks

    @lazy
    def shared_chunks(self) -> tuple[Chunk, ...]:
        """The chunks that follow the tiles' chunks. Joined, they are the predictor that all tiles share."""
        return tuple(self.chunks[self.grid.count :]) if self.is_tiled else ()

    @lazy
    def base(self) -> "Operation | None":
        if not self.entry.base:
            return None
        base = Operation(self._database, self.spec, self.entry.read_base(self._database))
        if self.is_tiled and not base.is_tiled:
            raise CorruptError(f"block {self.entry.base} is lossy, and cannot be the base of an exact array")
        return base

    def tile_bytes(self, tile: int) -> int:
        return math.prod(self.grid.shape(tile)) * self.spec.dtype.word_size

    def key(self, tile: int) -> Hashable:
        return tile_key(self.spec, self.entry, tile, self.chunks)

    @property
    def whole_key(self) -> Hashable:
        return whole_key(self.spec, self.entry, self.chunks)


def tile_key(spec: Spec, entry: Entry, tile: int, chunks: list[Chunk]) -> Hashable:
    """The cache key of a decoded tile: everything that its values depend on."""
    return spec, entry.codec, entry.base, tile, chunks[tile], *chunks[grid(spec).count :]


def whole_key(spec: Spec, entry: Entry, chunks: list[Chunk]) -> Hashable:
    """The cache key of an array that is cached in one piece."""
    return spec, entry.codec, entry.base, tuple(chunks)


class Plan:
    """How to rebuild a stored value, or just its leaves in `names`. Only their payload entries are read."""

    def __init__(self, database: Database, content: Content, names: Container[str] | None = None) -> None:
        self._database = database
        self.content = content
        self.tensors, scalars = content.schema.tensors, content.schema.scalars
        if names is not None:
            self.tensors = {name: tensor for name, tensor in self.tensors.items() if name in names}
        self.scalars = {name: content.scalars[at] for name, at in scalars.items() if names is None or name in names}

    def remove(self, names: Container[str]) -> list[str]:
        """Leave out these tensors. Returns those of them that the plan had."""
        tensors, self.tensors = self.tensors, {name: each for name, each in self.tensors.items() if name not in names}
        return [name for name in tensors if name in names]

    def arrays(self) -> list[tuple[str, int]]:
        """For each stored array to decode, its tensor's name and its index in the schema."""
        return [(name, array) for name, tensor in self.tensors.items() for array in tensor.arrays]

    def operation(self, array: int) -> Operation:
        return Operation(self._database, self.content.schema.arrays[array], self.content.entry(array))
