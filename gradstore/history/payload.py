"""Payload entries: the codec of a stored array, the blocks that hold its chunks, and the base it is coded against."""

import struct
from typing import Any, NamedTuple

from gradstore.blocks.database import Database
from gradstore.blocks.lmdb.batch import Batch
from gradstore.codecs.base import MAX_CHAIN_COST, codec_name
from gradstore.errors import CorruptError
from gradstore.history.lists import StoredList, write_list
from gradstore.ipld.link import Link

OWN_BLOCK_BYTES = 1 << 16  # LMDB wastes half a page per value on average, so smaller chunks share a block
PACK_BYTES = 1 << 18
INLINE_CHUNKS_BYTES = 1 << 14

_LOSS = struct.Struct("<32s2dB")
_FEEDBACKS = (None, "ef21", "residual")


class Chunk(NamedTuple):
    """A slice of a raw block that holds one encoded tile, or one piece of a lossy payload."""

    block: Link
    offset: int
    length: int

    def check_within(self, block_bytes: int) -> None:
        if self.offset + self.length > block_bytes:
            raise CorruptError(f"a chunk reaches past the end of block {self.block}")

    def cut(self, block: memoryview) -> memoryview:
        self.check_within(len(block))
        return block[self.offset : self.offset + self.length]


class Loss(NamedTuple):
    """The measured effect of a lossy codec on an array."""

    digest: bytes
    """The digest of the decoded array."""
    error: float
    max_error: float
    feedback: str | None


class Entry(NamedTuple):
    """One array's payload."""

    codec: str
    chunks: Any = None
    """A stored list of chunks; None for a fingerprint, which has no payload."""
    cost: int = 0
    """The cost of decoding this array and its chain of bases."""
    base: Link | None = None
    probe: bytes = b""
    """A small sample of the array, from which a later put estimates whether it is a useful base."""
    label: str = ""
    """The requested codec with its options; empty if that is the same as `codec_name`."""
    loss: Loss | None = None

    @property
    def codec_name(self) -> str:
        return codec_name(self.codec)

    def as_base(self) -> dict[str, Any]:
        """The node that a later entry's `base` links to. It has only the fields that decoding needs."""
        node: dict[str, Any] = {"codec": self.codec}
        if self.chunks is not None:
            node |= {"chunks": self.chunks, "cost": self.cost}
        if self.base:
            node["base"] = self.base
        return node

    def to_node(self) -> dict[str, Any]:
        node = self.as_base()
        if self.probe:
            node["probe"] = self.probe
        if self.label:
            node["label"] = self.label
        if self.loss:
            node["loss"] = _LOSS.pack(*self.loss[:3], _FEEDBACKS.index(self.loss.feedback))
        return node

    @staticmethod
    def from_node(node: Any) -> "Entry":
        if type(node) is dict:  # `parsing` would double the time per tensor, so the types are checked by hand
            codec, cost, base, probe = node.get("codec"), node.get("cost", 0), node.get("base"), node.get("probe", b"")
            label, loss = node.get("label", ""), _loss(node["loss"]) if "loss" in node else None
            is_typed = type(codec) is str and type(cost) is int and type(probe) is bytes and type(label) is str
            if is_typed and 0 <= cost <= MAX_CHAIN_COST and (base is None or type(base) is Link):
                return Entry(node["codec"], node.get("chunks"), cost, base, probe, label, loss)
        raise CorruptError("a payload entry is malformed")

    def read_chunks(self, database: Database) -> list[Chunk]:
        chunks = []
        for row in self.chunks if type(self.chunks) is list else StoredList(database, self.chunks or []).items():
            if type(row) is not list or tuple(map(type, row)) != (Link, int, int) or row[1] < 0 or row[2] < 0:
                raise CorruptError("a list of chunks is malformed")
            chunks.append(Chunk._make(row))
        return chunks

    def read_base(self, database: Database) -> "Entry":
        assert self.base
        base = Entry.from_node(database.node(self.base))
        if base.cost >= self.cost or base.chunks is None:  # strictly decreasing costs bound the chain's length
            raise CorruptError(f"block {self.base} cannot be a base")
        return base

    def page_links(self, database: Database) -> list[Link]:
        """The blocks that hold the list of chunks, if it is too long to be inline."""
        return StoredList(database, self.chunks or []).links()


def _loss(data: object) -> Loss:
    if type(data) is not bytes or len(data) != _LOSS.size or data[-1] >= len(_FEEDBACKS):
        raise CorruptError("the loss in a payload entry is malformed")
    digest, error, max_error, feedback = _LOSS.unpack(data)
    return Loss(digest, error, max_error, _FEEDBACKS[feedback])


def write_chunk_list(batch: Batch, chunks: list[Chunk]) -> Any:
    return write_list(batch, [list(chunk) for chunk in chunks], INLINE_CHUNKS_BYTES)


def own_link(data: bytes) -> Link | None:
    """Hash a chunk that is large enough for a block of its own; return None for a smaller one."""
    return Link.to_raw(data) if len(data) >= OWN_BLOCK_BYTES else None


class ChunkWriter:
    """Writes chunks into blocks, packing small ones together. Their locations are known only after `finish`."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._chunks: dict[int, Chunk] = {}
        self._count = 0
        self._pack: dict[bytes, list[int]] = {}
        self._pack_bytes = 0

    def add(self, data: bytes, link: Link | None) -> int:
        """Add a chunk, with `link = own_link(data)`. Return its key in the result of `finish`."""
        number, self._count = self._count, self._count + 1
        if link:
            self._chunks[number] = Chunk(self._batch.add(link, data), 0, len(data))
            return number
        if data not in self._pack:
            if self._pack_bytes + len(data) > PACK_BYTES:
                self._close_pack()
            self._pack_bytes += len(data)
        self._pack.setdefault(data, []).append(number)
        return number

    def finish(self) -> dict[int, Chunk]:
        """Write the last shared block, and return the location of every chunk."""
        if self._pack:
            self._close_pack()
        return self._chunks

    def _close_pack(self) -> None:
        block, offset = b"".join(self._pack), 0
        link = self._batch.add(Link.to_raw(block), block)
        for data, numbers in self._pack.items():
            self._chunks.update(dict.fromkeys(numbers, Chunk(link, offset, len(data))))
            offset += len(data)
        self._pack, self._pack_bytes = {}, 0
