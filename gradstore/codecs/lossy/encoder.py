"""Encode one tensor with a lossy codec: set non-finite values aside, apply error feedback, and measure the error."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from blake3 import blake3

from gradstore.codecs.base import FULL_COST, Codec, sparse_cost
from gradstore.codecs.lossless import Lossless
from gradstore.codecs.lossy import floats
from gradstore.codecs.lossy.adaptive import Adaptive
from gradstore.codecs.lossy.base import BASE, Hints, LossyCodec, Parts, Sparse
from gradstore.codecs.lossy.payload import ADDED, ALONE, GIVEN, NO_INDICES, Payload, dense
from gradstore.codecs.streams import split_into_blocks
from gradstore.codecs.tiles import read_only
from gradstore.errors import CorruptError, InvalidInputError
from gradstore.runtime.floats import ieee_floats
from gradstore.values.dtypes import Array, Spec
from gradstore.values.forms import Form

Feedback = Literal["ef21", "residual"] | None
EXACT_SHARE = 0.125  # a payload below this share of the raw size is accepted without trying `lossless`


@dataclass(frozen=True, slots=True)
class TensorContext:
    """Everything besides the values and the codec that a tensor's encoding depends on."""

    name: str
    step: int
    digest: bytes  # of the input; may be empty unless the codec `needs_digest`
    feedback: Feedback = None
    base: Array | None = None  # the previous step's decoded flat words
    residual: Array | None = None
    warm_parts: Parts = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class EncodedTensor:
    codec: str  # the id of the codec that decodes `chunks`
    chunks: list[bytes]
    words: Array  # the flat words that `chunks` decode to
    sums: floats.Sums  # x is the finite input, and y its decoded value
    uses_base: bool = False
    cost: int = FULL_COST
    parts: Parts = field(default_factory=dict)
    residual: Array | None = None

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.chunks))

    def as_keyframe(self, spec: Spec) -> "EncodedTensor":
        """Store the same decoded words losslessly, so that decoding needs no base."""
        codec = Lossless().for_dtype(spec.dtype)
        chunks = codec.encode_array(self.words, spec)
        return replace(self, codec=codec.id, chunks=chunks, uses_base=False, cost=FULL_COST)


def is_lossy(codec: Codec) -> bool:
    return isinstance(codec, LossyCodec | Adaptive)


def supports_lossy(form: Form) -> bool:
    """Whether lossy codecs apply to a tensor of this form. Other tensors are stored exactly."""
    return form.layout == "dense" and form.dtype.name in floats.LARGEST and 0 not in form.shape


def needs_digest(codec: Codec) -> bool:
    """Whether the codec is random and has no fixed seed, so that its seed is derived from the input's digest."""
    return getattr(codec, "seed", 0) is None


def encode(codec: Codec, words: Array, spec: Spec, context: TensorContext) -> EncodedTensor:
    """`words` must be flat and contiguous. They are not modified."""
    with ieee_floats(), np.errstate(all="ignore"):
        tensor = _TensorEncoder(words, spec, context)
        encoded: EncodedTensor | None
        if context.feedback and tensor.is_zero():  # zeros decode to zeros; a residual waits for a later step
            encoded, may_be_exact = tensor.losslessly(words.copy()), False
        elif isinstance(codec, LossyCodec):
            encoded = tensor.with_codec(codec)
            may_be_exact = codec._bounds_error
        else:
            assert isinstance(codec, Adaptive)
            encoded, may_be_exact = tensor.smallest_within(codec), True
        if encoded is None or (may_be_exact and encoded.nbytes > spec.nbytes * EXACT_SHARE):
            encoded = min(filter(None, (tensor.losslessly(), encoded)), key=lambda each: each.nbytes)
        return replace(encoded, residual=tensor.residual_after(encoded)) if context.feedback == "residual" else encoded


class _TensorEncoder:
    """Encodes one tensor. `_input` is the tensor with zeros for non-finite values, and `_target` adds the residual."""

    def __init__(self, words: Array, spec: Spec, context: TensorContext) -> None:
        self._words, self._spec, self._context = words, spec, context
        self._input, self._nonfinite = _zero_nonfinite(floats.widen(words, spec.dtype))
        self._target, residual = self._input, context.residual
        if residual is not None:
            self._target = floats.saturated(self._input + residual)
        self._base, self._base_nonfinite = None, NO_INDICES
        if context.base is not None:
            self._base, self._base_nonfinite = _zero_nonfinite(floats.widen(context.base, spec.dtype))

    def is_zero(self) -> bool:
        return not self._input[:64].any() and not self._input.any()

    def losslessly(self, words: Array | None = None) -> EncodedTensor:
        words = self._exact_words(slice(None)) if words is None else words
        return EncodedTensor("", [], words, self._compare(self._input, words)).as_keyframe(self._spec)

    def residual_after(self, encoded: EncodedTensor) -> Array:
        return floats.saturated(self._target - self._values(encoded.words))

    def smallest_within(self, codec: Adaptive) -> EncodedTensor | None:
        wanted = self._codec_input(adds=self._context.feedback == "ef21")
        best: EncodedTensor | None = None
        norms = floats.sums(self._target, wanted)
        allowed = codec.error * floats.relative(math.sqrt(norms.xx), math.sqrt(norms.yy))
        for candidates in codec._candidates(wanted, min(allowed, 1.0)):
            for candidate in candidates:
                encoded = self.with_codec(candidate)
                if not encoded or (best and encoded.nbytes >= best.nbytes):
                    break
                if self._compare(self._target, encoded.words).relative_error <= codec.error:
                    best = encoded
                    break
        return best

    def with_codec(self, codec: LossyCodec) -> EncodedTensor | None:
        adds = self._context.feedback == "ef21" and self._base is not None and not codec.predicts
        wanted = self._codec_input(adds)
        # Nothing can be added to a non-finite base value, so those elements are stored exactly too.
        indices = np.union1d(self._nonfinite, self._base_nonfinite) if adds else self._nonfinite
        is_cut = codec._ignores_positions and len(indices) > 0
        values = read_only(np.delete(wanted, indices) if is_cut else wanted.reshape(self._spec.shape))
        if not values.size or (parts := codec.compress(values, self._hints(codec))) is None:
            return None
        try:
            parts = {name: np.asarray(array) for name, array in parts.items()}
            base_use = GIVEN if parts.pop(BASE, None) is not None else ADDED if adds else ALONE
            payload = Payload(
                type(codec), self._spec, parts, base_use, 1.0, indices, self._exact_words(indices), is_cut
            )
            return self._finish(codec, payload, wanted)
        except (ValueError, TypeError, LookupError, AttributeError, CorruptError) as error:
            raise InvalidInputError(f"the codec {codec.id} failed on {self._context.name!r}: {error}") from error

    def _finish(self, codec: LossyCodec, payload: Payload, wanted: Array) -> EncodedTensor:
        """Decode the payload as a reader will, and store exactly any value that is NaN or breaks the guarantee."""
        output = payload.output(self._context.base)
        if self._context.feedback and not codec.contractive:
            payload = replace(payload, gain=_damping(wanted, dense(output, len(wanted))))
        words = payload.apply(output, self._context.base)
        is_sparse = isinstance(output, Sparse) and payload.base_use == ADDED
        changed = len(output[0]) if is_sparse else 0
        del output  # the largest array here
        sums = self._compare(self._input, words)
        violations = codec._violations(self._target, lambda: self._values(words))
        if math.isnan(sums.squared_error):
            violations = np.isnan(self._values(words)) | (violations is not None and violations)
        if violations is not None and violations.any():
            if payload.is_cut:
                raise ValueError("decompress returned NaN for finite values")
            indices = np.union1d(payload.kept_indices, np.flatnonzero(violations))
            payload = replace(payload, kept_indices=indices, kept=self._exact_words(indices))
            words[indices] = payload.kept
            sums = self._compare(self._input, words)
        chunks = split_into_blocks(payload.to_bytes())
        cost = sparse_cost(words, changed + len(payload.kept_indices)) if is_sparse else FULL_COST
        return EncodedTensor(codec.id, chunks, words, sums, payload.needs_base, cost, payload.parts)

    def _codec_input(self, adds: bool) -> Array:
        """The values that the codec must approximate: the target or, with `adds`, its difference from the base."""
        if not adds or self._base is None:
            wanted = self._target
        else:
            wanted = floats.saturated(self._target - self._base)
            wanted[self._base_nonfinite] = 0
        if len(self._nonfinite):
            wanted = wanted.copy()
            wanted[self._nonfinite] = 0
        return wanted

    def _hints(self, codec: LossyCodec) -> Hints:
        context, seed = self._context, getattr(codec, "seed", 0)
        # Under feedback, even a fixed seed must change with the step, or some values would never be sent.
        if seed is None or context.feedback:
            source = (context.step, context.name, context.digest if seed is None else seed)
            seed = int.from_bytes(blake3(ascii(source).encode()).digest(8), "little")
        base = read_only(self._base.reshape(self._spec.shape)) if codec.predicts and self._base is not None else None
        return Hints(seed=seed, earlier=context.warm_parts, base=base, feedback=bool(context.feedback))

    def _exact_words(self, indices: Array | slice) -> Array:
        if self._target is self._input:
            return self._words[indices].copy()
        words = floats.narrow(self._target.copy(), self._spec.dtype)
        words[self._nonfinite] = self._words[self._nonfinite]
        return words[indices]

    def _compare(self, values: Array, words: Array) -> floats.Sums:
        """Measure the error of `words` against `values`. Non-finite inputs count as zero."""
        if len(self._nonfinite):
            return floats.sums(values, self._values(words))
        return floats.sums(values, words, self._spec.dtype)

    def _values(self, words: Array) -> Array:
        values = floats.widen(words, self._spec.dtype)
        if len(self._nonfinite):
            values = values.copy()
            values[self._nonfinite] = 0
        return values


def _zero_nonfinite(values: Array) -> tuple[Array, Array]:
    """Return the values with zeros for NaNs and infinities, and the indices of those."""
    if floats.is_finite(values):
        return values, NO_INDICES
    is_finite = np.isfinite(values)
    return np.where(is_finite, values, 0), np.flatnonzero(~is_finite)


def _damping(wanted: Array, output: Array) -> float:
    """The gain from 0 to 1 that minimises the error. Whatever the codec did, that error is at most the input's norm."""
    found = floats.sums(wanted, floats.saturated(output.astype(wanted.dtype)))
    return min(max(found.xy / found.yy, 0.0), 1.0) if 0 < found.yy < math.inf else 1.0
