"""Encode one array exactly: reuse its predecessor's payload, code it as a delta against that, or code it alone."""

import math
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
from gradstore.tensorlogic.context import Context
from gradstore.tensorlogic.plan import Operation, tile_key
from gradstore.tensorlogic.reconstruct import MAX_BASES, Decoder
from gradstore.tensorlogic.statistics import Measures, combine, measure
from gradstore.values import words
from gradstore.values.dtypes import Array, Spec

PREDICTOR_OVERHEAD_BYTES = 128  # the link to the predictor, and the payload entry's label


class Predecessor(NamedTuple):
    """The array of the same name, dtype and shape in the base value."""

    entry: Entry
    summary: Summary
    may_be_base: bool = True
    """If not, its payload is only reused for an array that has not changed."""


class EncodedTile(NamedTuple):
    """A worker's result for one tile. It has no chunks if the codec keeps no payload."""

    encoder: "ExactEncoder"
    measures: Measures
    plain: Encoded | None = None
    """The chunk that does not use the array's predictor."""
    best: Encoded | None = None
    """The smaller of that chunk and the one that uses the predictor."""
    best_link: Link | None = None


class ExactEncoder:
    """Run the `jobs`, pass each result to `accept` in order, then call `finish`."""

    def __init__(
        self,
        context: Context,
        decoder: Decoder,
        spec: Spec,
        codec: TileCodec,
        previous: Predecessor | None,
        measures: Measures | None,
    ) -> None:
        """`measures` replaces the array's own statistics, for a sparse or quantized tensor."""
        self._context, self._decoder = context, decoder
        self._spec, self._codec, self._tile_count = spec, codec.for_dtype(spec.dtype), tiles.grid(spec).count
        is_usable = previous and previous.entry.codec_name == codec.id and not previous.entry.loss
        self._previous = previous if is_usable else None
        self._given_measures = measures
        self._tile_measures: list[Measures] = []
        self._cache_key = object()  # temporary, since a tile's real key depends on where its chunk is written
        self._probe = self._digest = b""
        self._is_unchanged = self._caches_tiles = self._uses_base = False
        self._base: Operation | None = None
        self._predictor: Once[SharedPredictor | None] | None = None
        self._unwritten_predictor = b""
        self._waiting_tiles: list[EncodedTile] = []
        self._tile_chunks: list[int] = []
        self._predictor_chunks: list[int] = []
        self._cost = self.coded_bytes = 0

    def jobs(self, matrix: Array, is_negligible: bool) -> Iterator[Job]:
        spec, previous, count = self._spec, self._previous, self._tile_count
        self._probe = self._codec.probe(matrix, spec.dtype)
        if not count or (previous and previous.entry.probe == self._probe):
            self._hash(matrix)
            self._is_unchanged = previous is not None and previous.summary.digest == self._digest
            if self._is_unchanged:
                return
        elif count > 1:
            yield Job(spec.nbytes, partial(self._hash, matrix), background=True)
        previous = previous if previous and previous.may_be_base else None
        if previous and self._codec.wants_base(self._probe, previous.entry.probe, spec.dtype, matrix.size):
            self._caches_tiles = True  # the next step is likely to use this array as its base
            if previous.entry.cost + FULL_COST <= MAX_CHAIN_COST:
                self._base = Operation(self._context.database, spec, previous.entry)
        if self._codec.wants_predictor(spec):
            self._predictor = Once()
            yield Job(spec.nbytes, partial(self._fitted_predictor, matrix), background=True, early=True)
        for index in range(count):
            yield Job(spec.nbytes // count, partial(self._encode, matrix, index, is_negligible))

    def _hash(self, matrix: Array) -> None:
        self._digest = words.digest(matrix, self._spec)

    def _fitted_predictor(self, matrix: Array) -> SharedPredictor | None:
        def fit() -> SharedPredictor | None:
            predictor = self._codec.fit_predictor(matrix, self._spec, self._base_tiles)
            self._unwritten_predictor = predictor.to_bytes() if predictor else b""
            return predictor

        return self._predictor(fit) if self._predictor else None

    def _encode(self, matrix: Array, index: int, is_negligible: bool) -> EncodedTile:
        tile, dtype, cache = tiles.cut(matrix, self._spec, index), self._spec.dtype, self._context.cache
        if tile.size == matrix.size and not self._digest:  # hash the only tile while it is in the CPU cache
            self._hash(tile)
        measures = measure(tile, dtype)
        if not self._codec.has_payload:
            return EncodedTile(self, measures)
        predictor, bases = self._fitted_predictor(matrix), self._base_tiles(index)
        if len(bases) == MAX_BASES and self._base and self._base.base:
            cache.pop(self._base.base.key(index))  # the next step will not need the older base
        best = plain = self._codec.encode(tile, dtype, bases, is_negligible)
        if predictor and (predicted := predictor.encode(index, tile, bases)) and len(predicted.data) < len(plain.data):
            best = predicted
        if self._caches_tiles and tile.nbytes <= cache.limit:
            cache.add((self._cache_key, index), tiles.read_only(tile.copy()), tile.nbytes)
        return EncodedTile(self, measures, plain, best, own_link(best.data))

    def _base_tiles(self, index: int) -> list[Array]:
        try:
            return self._decoder.decode(self._base, index, MAX_BASES, keep=True) if self._base else []
        except CorruptError:  # a damaged base must not fail the put; `verify` reports it
            return []

    def accept(self, tile: EncodedTile, chunks: ChunkWriter) -> None:
        """Write a tile's chunk. With a predictor, tiles wait until it has saved more bytes than it takes to store."""
        self._tile_measures.append(tile.measures)
        self._waiting_tiles.append(tile)
        is_last = len(self._tile_measures) == self._tile_count
        if predictor := self._unwritten_predictor:
            saved = sum(len(t.plain.data) - len(t.best.data) for t in self._waiting_tiles if t.plain and t.best)
            if saved > len(predictor) + PREDICTOR_OVERHEAD_BYTES:
                self._predictor_chunks = [chunks.add(piece, own_link(piece)) for piece in split_into_blocks(predictor)]
                self._unwritten_predictor, self.coded_bytes = b"", len(predictor)
            elif not is_last:
                return
        for each in self._waiting_tiles:
            if chosen := each.best if self._predictor_chunks else each.plain:
                self._write(chosen, each.best_link if chosen is each.best else own_link(chosen.data), chunks)
        self._waiting_tiles = []
        if is_last:  # free the predictors, the bases' too
            self._predictor, self._unwritten_predictor = None, b""
            self._base = self._base and Operation(self._context.database, self._spec, self._base.entry)

    def _write(self, chunk: Encoded, link: Link | None, chunks: ChunkWriter) -> None:
        if self._base:
            tile_bytes = self._base.tile_bytes(len(self._tile_chunks))
            self._uses_base |= self._codec.base_count(memoryview(chunk.data), tile_bytes) > 0
        self._tile_chunks.append(chunks.add(chunk.data, link))
        self._cost += chunk.cost
        self.coded_bytes += len(chunk.data)

    def finish(self, batch: Batch, written: dict[int, Chunk]) -> tuple[Summary, Entry]:
        """`written` gives the location of each chunk, by the number that the `ChunkWriter` returned for it."""
        summary = Summary(self._digest, *(self._given_measures or combine(self._tile_measures))[:5])
        if self._is_unchanged and self._previous:
            return summary if self._given_measures else self._previous.summary, self._previous.entry
        if not self._codec.has_payload:
            return summary, Entry(self._codec.id)
        chunks = [written[number] for number in self._tile_chunks + self._predictor_chunks]
        cost, base = math.ceil(self._cost / max(self._tile_count, 1)), None
        if self._uses_base and self._base:
            cost, base = cost + self._base.entry.cost, batch.add_node(self._base.entry.as_base())
        label = str(self._codec) if self._predictor_chunks else ""
        entry = Entry(self._codec.id, write_chunk_list(batch, chunks), cost, base, self._probe, label)
        for index in range(self._tile_count if self._caches_tiles else 0):
            if (tile := self._context.cache.pop((self._cache_key, index))) is not None:
                self._context.cache.add(tile_key(self._spec, entry, index, chunks), tile, tile.nbytes)
        return summary, entry
