"""Encode one array exactly: reuse its predecessor, code it against that, or code it alone."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from gradstore.blocks.lmdb.batch import Batch
from gradstore.codecs import tiles
from gradstore.codecs.base import FULL_COST, MAX_CHAIN_COST, Encoded, SharedPredictor, TileCodec
from gradstore.codecs.streams import split_into_blocks
from gradstore.errors import CorruptError
from gradstore.history.content import Summary
from gradstore.history.payload import Chunk, ChunkWriter, Entry, own_link, write_chunk_list
from gradstore.ipld.link import Link
from gradstore.runtime.lazy import Once
from gradstore.runtime.workers import Job
from gradstore.tensorlogic.ahead import Ahead
from gradstore.tensorlogic.context import Context
from gradstore.tensorlogic.plan import Operation, tile_key
from gradstore.tensorlogic.reconstruct import MAX_REACH, Decoder
from gradstore.tensorlogic.statistics import Measures, combine, measure
from gradstore.values import words
from gradstore.values.dtypes import Array, Spec

SHARED_OVERHEAD_BYTES = 128  # the link to it, and the label


class Predecessor(NamedTuple):
    """The array of the same name, dtype and shape in the value before."""

    entry: Entry
    summary: Summary


class CodedTile(NamedTuple):
    """What a worker hands back to the thread that writes."""

    owner: "ArrayEncoder"
    measures: Measures
    alone: Encoded | None = None
    """Its chunk without what the tiles share; None where the codec keeps no payload."""
    best: Encoded | None = None
    link: Link | None = None
    """The `own_link` of the best."""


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
        self._sharing: Once[SharedPredictor | None] | None = None
        self._shared_bytes, self._shared_numbers = b"", list[int]()
        self._undecided: list[CodedTile] = []
        self.measures: Measures | None = None
        """Set this where the array's own statistics are not the ones to store."""

    def jobs(self, matrix: Array, slight: bool, ahead: Ahead | None = None) -> Iterator[Job]:
        spec, before, count = self._spec, self._before, tiles.grid(self._spec).count
        ahead = ahead if ahead and ahead.codec == self._codec else None
        self._probe, self._digest = (
            (ahead.probe, ahead.digest) if ahead else (self._codec.probe(matrix, spec.dtype), b"")
        )
        if not count or (before and before.entry.probe == self._probe):
            self._hash(matrix)
            self._unchanged = before is not None and before.summary.digest == self._digest
            if self._unchanged:
                return
        elif count > 1 and not ahead:
            yield Job(spec.nbytes, partial(self._hash, matrix), background=True)
        if before and self._codec.wants_base(self._probe, before.entry.probe, spec.dtype, matrix.size):
            self._keep = True  # the next step is likely to want this one as its base
            if before.entry.cost + FULL_COST <= MAX_CHAIN_COST:
                self._base = Operation(self._context.database, spec, before.entry)
        elif ahead:
            for measures, chunk, link in ahead.tiles:
                yield Job(0, partial(CodedTile, self, measures, chunk, chunk, link))
            return
        if self._codec.wants_predictor(spec):
            self._sharing = Once()
            yield Job(spec.nbytes, partial(self._shared, matrix), background=True, early=True)
        for tile in range(count):
            yield Job(spec.nbytes // count, partial(self._encode, matrix, tile, slight))

    def _hash(self, matrix: Array) -> None:
        self._digest = words.digest(matrix, self._spec)

    def _shared(self, matrix: Array) -> SharedPredictor | None:
        def share() -> SharedPredictor | None:
            shared = self._codec.fit_predictor(matrix, self._spec, self._bases)
            self._shared_bytes = shared.to_bytes() if shared else b""
            return shared

        return self._sharing(share) if self._sharing else None

    def _encode(self, matrix: Array, index: int, slight: bool) -> CodedTile:
        tile, dtype = tiles.cut(matrix, self._spec, index), self._spec.dtype
        if tile.size == matrix.size and not self._digest:  # hash it while it is in the processor's cache
            self._hash(tile)
        measures = measure(tile, dtype)
        if not self._codec.has_payload:
            return CodedTile(self, measures)
        shared, bases = self._shared(matrix), self._bases(index)
        if len(bases) == MAX_REACH and self._base and self._base.base:
            self._context.cache.pop(self._base.base.key(index))  # the next step will not reach this far
        best = alone = self._codec.encode(tile, dtype, bases, slight)
        if shared and (other := shared.encode(index, tile, bases)) and len(other.data) < len(alone.data):
            best = other
        if self._keep and tile.nbytes <= self._context.cache.limit:
            self._context.cache.add((self._token, index), tiles.read_only(tile.copy()), tile.nbytes)
        return CodedTile(self, measures, alone, best, own_link(best.data))

    def _bases(self, tile: int) -> list[Array]:
        try:
            return self._decoder.decode(self._base, tile, MAX_REACH, keep=True) if self._base else []
        except CorruptError:  # damage in the past must not cost the present; `verify` reports it
            return []

    def accept(self, tile: CodedTile, chunks: ChunkWriter) -> None:
        """What the tiles share is stored only once they have saved more than it takes. Until then they wait."""
        self._measures.append(tile.measures)
        self._undecided.append(tile)
        is_last = len(self._measures) == tiles.grid(self._spec).count
        if shared := self._shared_bytes:
            saved = sum(
                len(each.alone.data) - len(each.best.data) for each in self._undecided if each.alone and each.best
            )
            if saved > len(shared) + SHARED_OVERHEAD_BYTES:
                self._shared_numbers = [chunks.add(piece, own_link(piece)) for piece in split_into_blocks(shared)]
                self._shared_bytes, self.coded_bytes = b"", len(shared)
            elif not is_last:
                return
        for each in self._undecided:
            if chosen := each.best if self._shared_numbers else each.alone:
                self._add(chosen, each.link if chosen is each.best else own_link(chosen.data), chunks)
        self._undecided = []
        if is_last:  # let go of the factors, the bases' too
            self._sharing, self._shared_bytes = None, b""
            self._base = self._base and Operation(self._context.database, self._spec, self._base.entry)

    def _add(self, chunk: Encoded, link: Link | None, chunks: ChunkWriter) -> None:
        if self._base:
            height, width = tiles.grid(self._spec).shape(len(self._chunk_numbers))
            tile_bytes = height * width * self._spec.dtype.word_size
            self._uses_base |= self._codec.base_count(memoryview(chunk.data), tile_bytes) > 0
        self._chunk_numbers.append(chunks.add(chunk.data, link))
        self._cost += chunk.cost
        self.coded_bytes += len(chunk.data)

    def finish(self, batch: Batch, places: dict[int, Chunk]) -> tuple[Summary, Entry]:
        if self._unchanged and self._before:
            summary, entry = self._before.summary, self._before.entry
            return Summary(self._digest, *self.measures[:5]) if self.measures else summary, entry
        summary = Summary(self._digest, *(self.measures or combine(self._measures))[:5])
        if not self._codec.has_payload:
            return summary, Entry(self._codec.id)
        chunks, count = (
            [places[number] for number in self._chunk_numbers + self._shared_numbers],
            len(self._chunk_numbers),
        )
        cost, base, label = -(-self._cost // max(count, 1)), None, str(self._codec) if self._shared_numbers else ""
        if self._uses_base and self._base:
            cost, base = cost + self._base.entry.cost, batch.add_node(self._base.entry.as_base())
        entry = Entry(self._codec.id, write_chunk_list(batch, chunks), cost, base, self._probe, label)
        for index in range(count if self._keep else 0):
            if (tile := self._context.cache.pop((self._token, index))) is not None:
                self._context.cache.add(tile_key(self._spec, entry, index, chunks), tile, tile.nbytes)
        return summary, entry
