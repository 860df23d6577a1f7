"""Encode one array exactly: reuse its predecessor, code it against that, or code it alone."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from gradstore.blocks.batch import Batch
from gradstore.codecs import tiles
from gradstore.codecs.base import FULL_COST, MAX_CHAIN_COST, TileCodec
from gradstore.errors import CorruptError
from gradstore.history.payload import Chunk, ChunkWriter, Entry, own_link, write_chunk_list
from gradstore.history.summary import Summary
from gradstore.ipld.link import Link
from gradstore.runtime.workers import Job
from gradstore.tensorlogic.context import Context
from gradstore.tensorlogic.plan import Operation, tile_key
from gradstore.tensorlogic.reconstruct import MAX_REACH, Decoder
from gradstore.tensorlogic.statistics import Measures, combine, measure
from gradstore.values import words
from gradstore.values.dtypes import Array, Spec


class Predecessor(NamedTuple):
    """The array of the same name, dtype and shape in the value before."""

    entry: Entry
    summary: Summary


class CodedTile(NamedTuple):
    """What a worker hands back to the thread that writes."""

    owner: "ArrayEncoder"
    measures: Measures
    data: bytes | None = None
    link: Link | None = None
    cost: int = 0
    uses_base: bool = False


class ArrayEncoder:
    """Call `jobs`, give each job's result to `accept` in order, then call `finish`."""

    def __init__(
        self, context: Context, decoder: Decoder, spec: Spec, codec: TileCodec, before: Predecessor | None
    ) -> None:
        self._context, self._decoder = context, decoder
        self._spec, self._codec = spec, codec
        self._before = before if before and before.entry.codec == codec.id and not before.entry.loss else None
        self._token = object()  # stands for the array in the cache until its chunks have their places
        self._probe = b""
        self._digest = b""
        self._unchanged = self._keep = self._uses_base = False
        self._base: Operation | None = None
        self._measures: list[Measures] = []
        self._chunk_numbers: list[int] = []
        self._cost = self.coded_bytes = 0
        self.measures: Measures | None = None
        """Set this where the array's own statistics are not the ones to store."""

    def jobs(self, matrix: Array, slight: bool) -> Iterator[Job]:
        spec, before, count = self._spec, self._before, tiles.grid(self._spec).count
        self._probe = self._codec.probe(matrix, spec.dtype)
        if not count or (before and before.entry.probe == self._probe):
            self._hash(matrix)
            self._unchanged = before is not None and before.summary.digest == self._digest
            if self._unchanged:
                return
        elif count > 1:
            yield Job(spec.nbytes, partial(self._hash, matrix), aside=True)
        if before and self._codec.wants_base(self._probe, before.entry.probe, spec.dtype, matrix.size):
            self._keep = True  # the next step is likely to want this one as its base
            if before.entry.cost + FULL_COST <= MAX_CHAIN_COST:
                self._base = Operation(self._context.database, spec, before.entry)
        for tile in range(count):
            yield Job(spec.nbytes // count, partial(self._encode, matrix, tile, slight))

    def _hash(self, matrix: Array) -> None:
        self._digest = words.digest(matrix, self._spec)

    def _encode(self, matrix: Array, index: int, slight: bool) -> CodedTile:
        tile, dtype = tiles.cut(matrix, self._spec, index), self._spec.dtype
        if tile.size == matrix.size and not self._digest:  # hash it while it is in the processor's cache
            self._hash(tile)
        measures = measure(tile, dtype)
        if not self._codec.has_payload:
            return CodedTile(self, measures)
        encoded = self._codec.encode(tile, dtype, self._bases(index), slight)
        if self._keep and tile.nbytes <= self._context.cache.limit:
            self._context.cache.add((self._token, index), tiles.frozen(tile.copy()), tile.nbytes)
        uses_base = self._base is not None and self._codec.reach(memoryview(encoded.data), tile.nbytes) > 0
        return CodedTile(self, measures, encoded.data, own_link(encoded.data), encoded.cost, uses_base)

    def _bases(self, tile: int) -> list[Array]:
        if not self._base:
            return []
        try:
            bases = self._decoder.decode(self._base, tile, MAX_REACH, keep=True)
        except CorruptError:  # damage in the past must not cost the present; `verify` reports it
            return []
        if len(bases) == MAX_REACH and self._base.base:
            self._context.cache.pop(self._base.base.key(tile))  # the next step will not reach this far
        return bases

    def accept(self, tile: CodedTile, chunks: ChunkWriter) -> None:
        self._measures.append(tile.measures)
        if tile.data is not None:
            self._chunk_numbers.append(chunks.add(tile.data, tile.link))
            self._cost += tile.cost
            self.coded_bytes += len(tile.data)
            self._uses_base |= tile.uses_base

    def finish(self, batch: Batch, places: dict[int, Chunk]) -> tuple[Summary, Entry]:
        if self._unchanged and self._before:
            summary, entry = self._before.summary, self._before.entry
            return Summary(self._digest, *self.measures[:5]) if self.measures else summary, entry
        summary = Summary(self._digest, *(self.measures or combine(self._measures))[:5])
        if not self._codec.has_payload:
            return summary, Entry(self._codec.id)
        chunks = [places[number] for number in self._chunk_numbers]
        cost, base = -(-self._cost // max(len(chunks), 1)), None
        if self._uses_base and self._base:
            cost, base = cost + self._base.entry.cost, batch.add_node(self._base.entry.as_base())
        entry = Entry(self._codec.id, write_chunk_list(batch, chunks), cost, base, self._probe)
        for index, chunk in enumerate(chunks if self._keep else ()):
            if (tile := self._context.cache.pop((self._token, index))) is not None:
                self._context.cache.add(tile_key(self._spec, entry, index, chunk), tile, tile.nbytes)
        return summary, entry
