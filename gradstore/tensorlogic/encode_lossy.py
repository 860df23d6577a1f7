"""Encode one array with a lossy codec. It is coded whole, since those rest on its norm, its rank and the like."""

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


class CodedArray(NamedTuple):
    """What a worker hands back to the thread that writes."""

    owner: "LossyEncoder"
    message: EncodedTensor | None = None
    """None if the array is its predecessor's."""
    links: Sequence[Link | None] = ()


class LossyEncoder:
    """Used as an `ArrayEncoder` is. `before` may have any codec."""

    def __init__(
        self,
        context: Context,
        decoder: Decoder,
        spec: Spec,
        before: Predecessor | None,
        coding: EncodingState,
        name: str,
        step: int,
    ) -> None:
        self._context, self._decoder, self._spec, self._before = context, decoder, spec, before
        self._coding, self._name, self._step = coding, name, step + coding.steps  # it moves on even without a parent
        self._codec: Codec = coding.codec_for(name)
        self._label, self._predicts = str(self._codec), isinstance(self._codec, LossyCodec) and self._codec.predicts
        self._token = object()  # stands for the array in the cache until its chunks have their places
        self._chunk_numbers: list[int] = []
        self._entry: Entry | None = None  # without its chunks and base
        self._digest = self._probe = b""
        self._uses_base = self._keep = False
        self.coded_bytes = 0

    def jobs(self, matrix: Array) -> Iterator[Job]:
        spec, before, codec = self._spec, self._before, self._codec
        is_large = spec.nbytes > tiles.TILE_BYTES
        if self._predicts or is_large:  # a few values are enough to tell that an array has changed
            self._probe = Lossless().probe(matrix, spec.dtype)[: None if self._predicts else SHORT_PROBE_BYTES]
        may_be_unchanged = before is not None and before.entry.probe == self._probe
        if is_large and not may_be_unchanged and not encoder.needs_digest(codec):
            yield Job(spec.nbytes, partial(self._describe_input, matrix), background=True)
            yield Job(spec.nbytes, partial(self._encode, matrix))
        else:
            yield Job(spec.nbytes, partial(self._describe_and_encode, matrix))

    def _describe_input(self, matrix: Array) -> None:
        self._digest, self._measures = words.digest(matrix, self._spec), measure_all(matrix, self._spec)

    def _describe_and_encode(self, matrix: Array) -> CodedArray:
        self._describe_input(matrix)
        return CodedArray(self) if self._is_unchanged() else self._encode(matrix, self._digest)

    def _encode(self, matrix: Array, digest: bytes = b"") -> CodedArray:
        spec, coding, before = self._spec, self._coding, self._before
        self._keep = self._wants_base(matrix.size) if self._predicts else coding.feedback == "ef21"
        base, residual = self._base() if self._keep else None, coding.residual(self._name, spec)
        situation = TensorContext(self._name, self._step, digest, coding.feedback, base, residual, self._warm_parts())
        coded = encoder.encode(self._codec, words.contiguous(matrix, spec).reshape(-1), spec, situation)
        if before and coded.uses_base and before.entry.cost + coded.cost > MAX_CHAIN_COST:
            coded = coded.as_keyframe(spec)
        return CodedArray(self, coded, list(map(own_link, coded.chunks)))

    def _is_unchanged(self) -> bool:
        before = self._before
        if not before or not before.entry.loss or before.summary.digest != self._digest:
            return False
        is_repeatable = not (self._coding.feedback or before.entry.loss.feedback or encoder.needs_digest(self._codec))
        return is_repeatable and before.entry.label == self._label

    def _wants_base(self, size: int) -> bool:
        if not self._before or self._before.entry.cost + FULL_COST > MAX_CHAIN_COST:
            return False
        return Lossless().wants_base(self._probe, self._before.entry.probe, self._spec.dtype, size)

    def _base(self) -> Array | None:
        """Damage in the past must not cost the present: feedback starts afresh, and `verify` reports it."""
        with suppress(CorruptError):
            if self._before:
                operation = Operation(self._context.database, self._spec, self._before.entry)
                base = self._decoder.decode_whole(operation, keep=False)
                self._context.cache.pop(operation.whole_key)  # the next step builds on this one instead
                return base
        return None

    def _warm_parts(self) -> Parts:
        codec, before = self._codec, self._before
        if isinstance(codec, LossyCodec) and codec.warm_parts and before and before.entry.codec == codec.id:
            with suppress(CorruptError):
                parts = self._decoder.payload(Operation(self._context.database, self._spec, before.entry)).parts
                return {name: parts[name] for name in codec.warm_parts if name in parts}
        return {}

    def accept(self, result: CodedArray, chunks: ChunkWriter) -> None:
        if not (coded := result.message):
            return
        self._chunk_numbers = list(map(chunks.add, coded.chunks, result.links))
        self._uses_base, self.coded_bytes, sums = coded.uses_base, coded.nbytes, coded.sums
        digest = words.digest(coded.words, self._spec)  # only now, while the chunks are on their way to the disk
        loss = Loss(digest, sums.relative_error, sums.max_error, self._coding.feedback)
        self._entry = Entry(coded.codec, cost=coded.cost, probe=self._probe, label=self._label, loss=loss)
        self._coding.record_tensor(self._name, self._spec, coded)
        if self._keep:
            self._context.cache.add(self._token, tiles.read_only(coded.words), self._spec.nbytes)

    def finish(self, batch: Batch, places: dict[int, Chunk]) -> tuple[Summary, Entry]:
        summary, entry, before = Summary(self._digest, *self._measures[:5]), self._entry, self._before
        if not entry:
            assert before and before.entry.loss  # noqa: PT018
            self._coding.record_error(self._name, summary.norm, summary.norm * before.entry.loss.error)
            return summary, before.entry
        chunks = [places[number] for number in self._chunk_numbers]
        entry = entry._replace(chunks=write_chunk_list(batch, chunks))
        if self._uses_base and before:
            entry = entry._replace(cost=entry.cost + before.entry.cost, base=batch.add_node(before.entry.as_base()))
        if (decoded := self._context.cache.pop(self._token)) is not None:
            self._context.cache.add(whole_key(self._spec, entry, chunks), decoded, decoded.nbytes)
        return summary, entry
