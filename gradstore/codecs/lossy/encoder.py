"""Put one tensor through a lossy codec: set aside what is not finite, apply feedback, and measure the result."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from blake3 import blake3

from gradstore.codecs.base import FULL_COST, Codec, sparse_cost
from gradstore.codecs.exact import exact_chunks
from gradstore.codecs.lossless import Lossless
from gradstore.codecs.lossy import floats
from gradstore.codecs.lossy.adaptive import Adaptive
from gradstore.codecs.lossy.base import BASE, Hints, LossyCodec, Parts, Sparse
from gradstore.codecs.lossy.payload import ADDED, ALONE, GIVEN, NO_PLACES, Payload, dense
from gradstore.codecs.streams import split_into_blocks
from gradstore.codecs.tiles import read_only
from gradstore.errors import CorruptError, InvalidInputError
from gradstore.runtime.floats import ieee_floats
from gradstore.values.dtypes import Array, Spec
from gradstore.values.forms import Form

Feedback = Literal["ef21", "residual"] | None
EXACT_SHARE = 0.125  # of the raw size; a payload below this is taken without trying an exact one


@dataclass(frozen=True, slots=True)
class TensorContext:
    """What a tensor's coding depends on, besides its values and its codec."""

    name: str
    step: int
    digest: bytes
    """Of the input; it may be empty unless the codec `needs_digest`."""
    feedback: Feedback = None
    base: Array | None = None
    """The flat words that the step before decoded to."""
    residual: Array | None = None
    earlier: Parts = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class EncodedTensor:
    """A coded tensor."""

    codec: str
    """The id that decodes `chunks`."""
    chunks: list[bytes]
    words: Array
    """What they decode to, flat."""
    sums: floats.Sums
    """Of the finite input and of what that became."""
    uses_base: bool = False
    cost: int = FULL_COST
    parts: Parts = field(default_factory=dict)
    residual: Array | None = None

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.chunks))

    def as_keyframe(self, spec: Spec) -> "EncodedTensor":
        """The same decoded words, stored exactly, so that they need no base."""
        chunks = exact_chunks(self.words, spec)
        return replace(self, codec=Lossless.id, chunks=chunks, uses_base=False, cost=FULL_COST)


def is_lossy(codec: Codec) -> bool:
    return isinstance(codec, LossyCodec | Adaptive)


def supports_lossy(form: Form) -> bool:
    """Whether lossy codecs apply to such a tensor. All others stay exact."""
    return form.layout == "dense" and form.dtype.name in floats.LARGEST and 0 not in form.shape


def needs_digest(codec: Codec) -> bool:
    """Whether it is random, and has no seed but the one that follows from the input."""
    return getattr(codec, "seed", 0) is None


def encode(codec: Codec, words: Array, spec: Spec, situation: TensorContext) -> EncodedTensor:
    """`words` are flat and contiguous, and are left as they are."""
    with ieee_floats(), np.errstate(all="ignore"):
        tensor = _Tensor(words, spec, situation)
        message: EncodedTensor | None
        if situation.feedback and tensor.is_zero():  # no earlier step may show through; a residual waits
            message, may_be_exact = tensor.exactly(words.copy()), False
        elif isinstance(codec, LossyCodec):
            message = tensor.through(codec)
            may_be_exact = codec._promises_error
        else:
            assert isinstance(codec, Adaptive)
            message, may_be_exact = tensor.smallest_within(codec), True
        if message is None or (may_be_exact and message.nbytes > spec.nbytes * EXACT_SHARE):
            message = min(filter(None, (tensor.exactly(), message)), key=lambda each: each.nbytes)
        return replace(message, residual=tensor.left_over(message)) if situation.feedback == "residual" else message


class _Tensor:
    """`input` is what was given, `target` what should come out, and both have zeros where it was not finite."""

    def __init__(self, words: Array, spec: Spec, situation: TensorContext) -> None:
        self._words, self._spec, self._situation = words, spec, situation
        self._input, self._holes = _finite(floats.widen(words, spec.dtype))
        self._target, residual = self._input, situation.residual
        if residual is not None:
            self._target = floats.saturated(self._input + residual)
        self._base, self._base_holes = None, NO_PLACES
        if situation.base is not None:
            self._base, self._base_holes = _finite(floats.widen(situation.base, spec.dtype))

    def is_zero(self) -> bool:
        return not self._input[:64].any() and not self._input.any()

    def exactly(self, words: Array | None = None) -> EncodedTensor:
        words = self._exact_words(slice(None)) if words is None else words
        return EncodedTensor("", [], words, floats.sums(self._input, self._values(words))).as_keyframe(self._spec)

    def left_over(self, message: EncodedTensor) -> Array:
        return floats.saturated(self._target - self._values(message.words))

    def smallest_within(self, codec: Adaptive) -> EncodedTensor | None:
        wanted = self._wanted(adds=self._situation.feedback == "ef21")
        best: EncodedTensor | None = None
        norms = floats.sums(self._target, wanted)
        allowed = codec.error * floats.relative(math.sqrt(norms.xx), math.sqrt(norms.yy))
        for ladder in codec._candidates(wanted, min(allowed, 1.0)):
            for candidate in ladder:
                message = self.through(candidate)
                if not message or (best and message.nbytes >= best.nbytes):
                    break
                if floats.sums(self._target, self._values(message.words)).relative_error <= codec.error:
                    best = message
                    break
        return best

    def through(self, codec: LossyCodec) -> EncodedTensor | None:
        adds = self._situation.feedback == "ef21" and self._base is not None and not codec.predicts
        wanted = self._wanted(adds)
        # Nothing can be added to a base that is not finite, so the tensor starts afresh at those places.
        places = np.union1d(self._holes, self._base_holes) if adds else self._holes
        is_cut = codec._ignores_places and len(places) > 0
        values = read_only(np.delete(wanted, places) if is_cut else wanted.reshape(self._spec.shape))
        if not values.size or (parts := codec.compress(values, self._hints(codec))) is None:
            return None
        try:
            parts = {name: np.asarray(array) for name, array in parts.items()}
            base_use = GIVEN if parts.pop(BASE, None) is not None else ADDED if adds else ALONE
            payload = Payload(type(codec), self._spec, parts, base_use, 1.0, places, self._exact_words(places), is_cut)
            return self._finish(codec, payload, wanted)
        except (ValueError, TypeError, LookupError, AttributeError, CorruptError) as error:
            raise InvalidInputError(f"the codec {codec.id} failed on {self._situation.name!r}: {error}") from error

    def _finish(self, codec: LossyCodec, payload: Payload, wanted: Array) -> EncodedTensor:
        """Decode as a reader will, and mend what came out wrong."""
        output = payload.output(self._situation.base)
        if self._situation.feedback and not codec.contractive:
            payload = replace(payload, gain=_damping(wanted, dense(output, len(wanted))))
        words = payload.apply(output, self._situation.base)
        decoded = self._values(words)
        sums, misses = floats.sums(self._input, decoded), codec._misses(self._target, decoded)
        if math.isnan(sums.squared_error):
            misses = np.isnan(decoded) | (misses is not None and misses)
        if misses is not None and misses.any():
            if payload.is_cut:
                raise ValueError("it gave NaN for finite values")
            places = np.union1d(payload.places, np.flatnonzero(misses))
            payload = replace(payload, places=places, kept=self._exact_words(places))
            words[places] = payload.kept
            sums = floats.sums(self._input, self._values(words))
        chunks = split_into_blocks(payload.to_bytes())
        is_sparse = isinstance(output, Sparse) and payload.base_use == ADDED
        cost = sparse_cost(words, len(output[0]) + len(payload.places)) if is_sparse else FULL_COST
        return EncodedTensor(codec.id, chunks, words, sums, payload.needs_base, cost, payload.parts)

    def _wanted(self, adds: bool) -> Array:
        """What the codec is to approximate."""
        if not adds or self._base is None:
            wanted = self._target
        else:
            wanted = floats.saturated(self._target - self._base)
            wanted[self._base_holes] = 0
        if len(self._holes):
            wanted = wanted.copy()
            wanted[self._holes] = 0
        return wanted

    def _hints(self, codec: LossyCodec) -> Hints:
        situation, seed = self._situation, getattr(codec, "seed", 0)
        # Under feedback even a given seed moves on with the step, or some values would never be sent.
        if seed is None or situation.feedback:
            source = (situation.step, situation.name, situation.digest if seed is None else seed)
            seed = int.from_bytes(blake3(ascii(source).encode()).digest(8), "little")
        base = read_only(self._base.reshape(self._spec.shape)) if codec.predicts and self._base is not None else None
        return Hints(seed=seed, earlier=situation.earlier, base=base, feedback=bool(situation.feedback))

    def _exact_words(self, places: Array | slice) -> Array:
        if self._target is self._input:
            return self._words[places].copy()
        words = floats.narrow(self._target.copy(), self._spec.dtype)
        words[self._holes] = self._words[self._holes]
        return words[places]

    def _values(self, words: Array) -> Array:
        values = floats.widen(words, self._spec.dtype)
        if len(self._holes):
            values = values.copy()
            values[self._holes] = 0
        return values


def _finite(values: Array) -> tuple[Array, Array]:
    """The values with zeros for those that are not finite, and the places of those."""
    if (is_finite := np.isfinite(values)).all():
        return values, NO_PLACES
    return np.where(is_finite, values, 0), np.flatnonzero(~is_finite)


def _damping(wanted: Array, output: Array) -> float:
    """The factor that leaves the least error. That is below the input's norm, whatever the codec did."""
    found = floats.sums(wanted, floats.saturated(output.astype(wanted.dtype)))
    return min(max(found.xy / found.yy, 0.0), 1.0) if 0 < found.yy < math.inf else 1.0
