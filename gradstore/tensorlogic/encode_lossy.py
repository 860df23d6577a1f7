"""Encode one array with a lossy codec. It is coded whole, since those rest on its norm, its rank and the like."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from gradstore.blocks.batch import Batch
from gradstore.codecs import tiles
from gradstore.codecs.base import FULL_COST, MAX_CHAIN_COST, Codec
from gradstore.codecs.coding import Coding
from gradstore.codecs.lossless import Lossless
from gradstore.codecs.lossy import message
from gradstore.codecs.lossy.base import LossyCodec, Parts
from gradstore.codecs.lossy.message import Message, Situation
from gradstore.errors import CorruptError
from gradstore.history.payload import Chunk, ChunkWriter, Entry, Loss, own_link, write_chunk_list
from gradstore.history.summary import Summary
from gradstore.ipld.link import Link
from gradstore.runtime.workers import Job
from gradstore.tensorlogic.context import Context
from gradstore.tensorlogic.encode import Predecessor
from gradstore.tensorlogic.plan import Operation, whole_key
from gradstore.tensorlogic.reconstruct import Decoder
from gradstore.tensorlogic.statistics import measure_all
from gradstore.values import words
from gradstore.values.dtypes import Array, Spec


class CodedArray(NamedTuple):
    """What a worker hands back to the thread that writes."""

    owner: "LossyEncoder"
    chunks: list[tuple[bytes, Link | None]]


class LossyEncoder:
    """Used as an `ArrayEncoder` is. `before` may have any codec."""

    def __init__(
        self,
        context: Context,
        decoder: Decoder,
        spec: Spec,
        before: Predecessor | None,
        coding: Coding,
        name: str,
        step: int,
    ) -> None:
        self._context, self._decoder, self._spec, self._before = context, decoder, spec, before
        self._coding, self._name, self._step = coding, name, step
        self._codec: Codec = coding.codec_for(name)
        self._token = object()  # stands for the array in the cache until its chunks have their places
        self._chunk_numbers: list[int] = []
        self._entry: Entry | None = None  # without its chunks and base
        self._uses_base = False
        self.coded_bytes = 0

    def jobs(self, matrix: Array) -> Iterator[Job]:
        yield Job(self._spec.nbytes, partial(self._measure, matrix), aside=True)
        yield Job(self._spec.nbytes, partial(self._encode, matrix))

    def _measure(self, matrix: Array) -> None:
        self._measures = measure_all(matrix, self._spec)

    def _encode(self, matrix: Array) -> CodedArray:
        spec, coding, before = self._spec, self._coding, self._before
        flat = words.contiguous(matrix, spec).reshape(-1)
        self._digest = words.digest(flat, spec)
        if self._is_unchanged():
            return CodedArray(self, [])
        predicts = isinstance(self._codec, LossyCodec) and self._codec.predicts
        probe = Lossless().probe(matrix, spec.dtype) if predicts else b""
        wants_base = self._wants_base(probe, flat.size) if predicts else coding.feedback == "ef21"
        base, residual = self._base() if wants_base else None, coding.residual(self._name, spec)
        situation = Situation(self._name, self._step, self._digest, coding.feedback, base, residual, self._warm_parts())
        coded = message.encode(self._codec, flat, spec, situation)
        if before and coded.uses_base and before.entry.cost + coded.cost > MAX_CHAIN_COST:
            coded = coded.as_keyframe(spec)
        coding.note(self._name, spec, coded)
        self._describe(coded, probe)
        if coding.feedback == "ef21" or (predicts and wants_base):
            self._context.cache.add(self._token, tiles.frozen(coded.words), spec.nbytes)
        return CodedArray(self, [(chunk, own_link(chunk)) for chunk in coded.chunks])

    def _is_unchanged(self) -> bool:
        before, is_repeatable = self._before, message.is_repeatable(self._codec, self._coding.feedback)
        if not before or not is_repeatable or not before.entry.loss or before.summary.digest != self._digest:
            return False
        return (before.entry.label, before.entry.loss.feedback) == (str(self._codec), None)

    def _wants_base(self, probe: bytes, size: int) -> bool:
        if not self._before or self._before.entry.cost + FULL_COST > MAX_CHAIN_COST:
            return False
        return Lossless().wants_base(probe, self._before.entry.probe, self._spec.dtype, size)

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

    def _describe(self, coded: Message, probe: bytes) -> None:
        sums, self._uses_base = coded.sums, coded.uses_base
        digest = words.digest(coded.words, self._spec)
        loss = Loss(digest, sums.relative_error, sums.max_error * sums.unit, self._coding.feedback)
        self._entry = Entry(coded.codec, cost=coded.cost, probe=probe, label=str(self._codec), loss=loss)

    def accept(self, coded: CodedArray, chunks: ChunkWriter) -> None:
        self._chunk_numbers = [chunks.add(data, link) for data, link in coded.chunks]
        self.coded_bytes = sum(len(data) for data, _ in coded.chunks)

    def finish(self, batch: Batch, places: dict[int, Chunk]) -> tuple[Summary, Entry]:
        summary, entry, before = Summary(self._digest, *self._measures[:5]), self._entry, self._before
        if not entry:
            assert before
            return summary, before.entry
        chunks = [places[number] for number in self._chunk_numbers]
        entry = entry._replace(chunks=write_chunk_list(batch, chunks))
        if self._uses_base and before:
            entry = entry._replace(cost=entry.cost + before.entry.cost, base=batch.add_node(before.entry.as_base()))
        if (decoded := self._context.cache.pop(self._token)) is not None:
            self._context.cache.add(whole_key(self._spec, entry, chunks), decoded, decoded.nbytes)
        return summary, entry
