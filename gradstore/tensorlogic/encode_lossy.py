"""Encode one array with a lossy codec. The array is not tiled, since lossy codecs need its norm, rank and the like."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from gradstore.blocks.lmdb.batch import Batch
from gradstore.codecs import tiles
from gradstore.codecs.base import FULL_COST, MAX_CHAIN_COST, Codec
from gradstore.codecs.compressor import EncodingState
from gradstore.codecs.lossless import Lossless
from gradstore.codecs.lossy import encoder
from gradstore.codecs.lossy.base import LossyCodec, Parts
from gradstore.codecs.lossy.encoder import EncodedTensor, TensorContext
from gradstore.errors import CorruptError
from gradstore.history.content import Summary
from gradstore.history.payload import Chunk, ChunkWriter, Entry, Loss, own_link, write_chunk_list
from gradstore.ipld.link import Link
from gradstore.runtime.workers import Job
from gradstore.tensorlogic.context import Context
from gradstore.tensorlogic.encode import Predecessor
from gradstore.tensorlogic.plan import Operation, whole_key
from gradstore.tensorlogic.reconstruct import Decoder
from gradstore.tensorlogic.statistics import measure_all
from gradstore.values import words
from gradstore.values.dtypes import Array, Spec

SHORT_PROBE_BYTES = 32


class EncodedArray(NamedTuple):
    """A worker's result."""

    encoder: "LossyEncoder"
    tensor: EncodedTensor | None = None
    """None if the array is unchanged, so that its predecessor's payload is reused."""
    links: Sequence[Link | None] = ()


class LossyEncoder:
    """Has the same methods as `ExactEncoder`. The predecessor may have any codec."""

    def __init__(
        self,
        context: Context,
        decoder: Decoder,
        spec: Spec,
        previous: Predecessor | None,
        encoding: EncodingState,
        name: str,
        step: int,
    ) -> None:
        self._context, self._decoder, self._spec, self._previous = context, decoder, spec, previous
        self._encoding, self._name = encoding, name
        self._step = step + encoding.steps  # a Compressor's random choices must change even if no put has a parent
        self._codec: Codec = encoding.codec_for(name)
        self._label, self._predicts = str(self._codec), isinstance(self._codec, LossyCodec) and self._codec.predicts
        self._cache_key = object()  # temporary, since the real key depends on where the chunks are written
        self._chunk_numbers: list[int] = []
        self._entry: Entry | None = None  # without its chunks and base
        self._digest = self._probe = b""
        self._uses_base = self._is_next_base = False
        self.coded_bytes = 0

    def jobs(self, matrix: Array) -> Iterator[Job]:
        spec, previous, codec = self._spec, self._previous, self._codec
        is_large = spec.nbytes > tiles.TILE_BYTES
        if self._predicts or is_large:  # a few values are enough to tell that an array has changed
            self._probe = Lossless().probe(matrix, spec.dtype)[: None if self._predicts else SHORT_PROBE_BYTES]
        may_be_unchanged = previous is not None and previous.entry.probe == self._probe
        if is_large and not may_be_unchanged and not encoder.needs_digest(codec):
            yield Job(spec.nbytes, partial(self._hash_and_measure, matrix), background=True)
            yield Job(spec.nbytes, partial(self._encode, matrix))
        else:
            yield Job(spec.nbytes, partial(self._encode_if_changed, matrix))

    def _hash_and_measure(self, matrix: Array) -> None:
        self._digest, self._measures = words.digest(matrix, self._spec), measure_all(matrix, self._spec)

    def _encode_if_changed(self, matrix: Array) -> EncodedArray:
        self._hash_and_measure(matrix)
        return EncodedArray(self) if self._is_unchanged() else self._encode(matrix, self._digest)

    def _encode(self, matrix: Array, digest: bytes = b"") -> EncodedArray:
        spec, encoding, previous = self._spec, self._encoding, self._previous
        self._is_next_base = self._wants_base(matrix.size) if self._predicts else encoding.feedback == "ef21"
        base, residual = self._base() if self._is_next_base else None, encoding.residual(self._name, spec)
        inputs = TensorContext(self._name, self._step, digest, encoding.feedback, base, residual, self._warm_parts())
        coded = encoder.encode(self._codec, words.contiguous(matrix, spec).reshape(-1), spec, inputs)
        if previous and coded.uses_base and previous.entry.cost + coded.cost > MAX_CHAIN_COST:
            coded = coded.as_keyframe(spec)
        return EncodedArray(self, coded, list(map(own_link, coded.chunks)))

    def _is_unchanged(self) -> bool:
        previous = self._previous
        if not previous or not previous.entry.loss or previous.summary.digest != self._digest:
            return False
        has_feedback = self._encoding.feedback or previous.entry.loss.feedback
        return previous.entry.label == self._label and not has_feedback and not encoder.needs_digest(self._codec)

    def _wants_base(self, size: int) -> bool:
        if not self._previous or self._previous.entry.cost + FULL_COST > MAX_CHAIN_COST:
            return False
        return Lossless().wants_base(self._probe, self._previous.entry.probe, self._spec.dtype, size)

    def _base(self) -> Array | None:
        """A damaged base must not fail the put: error feedback starts afresh, and `verify` reports the damage."""
        with suppress(CorruptError):
            if self._previous:
                operation = Operation(self._context.database, self._spec, self._previous.entry)
                base = self._decoder.decode_whole(operation, keep=False)
                self._context.cache.pop(operation.whole_key)  # the next step's base is the new array
                return base
        return None

    def _warm_parts(self) -> Parts:
        codec, previous = self._codec, self._previous
        if isinstance(codec, LossyCodec) and codec.warm_parts and previous and previous.entry.codec == codec.id:
            with suppress(CorruptError):
                parts = self._decoder.payload(Operation(self._context.database, self._spec, previous.entry)).parts
                return {name: parts[name] for name in codec.warm_parts if name in parts}
        return {}

    def accept(self, result: EncodedArray, chunks: ChunkWriter) -> None:
        if not (coded := result.tensor):
            return
        self._chunk_numbers = list(map(chunks.add, coded.chunks, result.links))
        self._uses_base, self.coded_bytes, sums = coded.uses_base, coded.nbytes, coded.sums
        digest = words.digest(coded.words, self._spec)  # here, so that it overlaps with the disk writes
        loss = Loss(digest, sums.relative_error, sums.max_error, self._encoding.feedback)
        self._entry = Entry(coded.codec, cost=coded.cost, probe=self._probe, label=self._label, loss=loss)
        self._encoding.record_tensor(self._name, self._spec, coded)
        if self._is_next_base:
            self._context.cache.add(self._cache_key, tiles.read_only(coded.words), self._spec.nbytes)

    def finish(self, batch: Batch, written: dict[int, Chunk]) -> tuple[Summary, Entry]:
        summary, entry, previous = Summary(self._digest, *self._measures[:5]), self._entry, self._previous
        if not entry:
            assert previous and previous.entry.loss  # noqa: PT018
            self._encoding.record_error(self._name, summary.norm, summary.norm * previous.entry.loss.error)
            return summary, previous.entry
        chunks = [written[number] for number in self._chunk_numbers]
        entry = entry._replace(chunks=write_chunk_list(batch, chunks))
        if self._uses_base and previous:
            entry = entry._replace(cost=entry.cost + previous.entry.cost, base=batch.add_node(previous.entry.as_base()))
        if (decoded := self._context.cache.pop(self._cache_key)) is not None:
            self._context.cache.add(whole_key(self._spec, entry, chunks), decoded, decoded.nbytes)
        return summary, entry
