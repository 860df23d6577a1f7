"""`Compressor`: a codec that keeps state between steps, for error feedback, warm-up and statistics."""

import math
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass, field
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np

from gradstore.codecs.base import Codec, IntRange, TileCodec, refuse
from gradstore.codecs.lossless import Lossless
from gradstore.codecs.lossy import encoder, floats
from gradstore.codecs.lossy.encoder import EncodedTensor, Feedback, TensorContext
from gradstore.codecs.registry import CodecLike, codec_chooser
from gradstore.codecs.standalone import Compressed, CompressedTensor, checksum, compression_ratio
from gradstore.codecs.tiles import read_only
from gradstore.errors import CorruptError, InvalidInputError
from gradstore.runtime import workers
from gradstore.runtime.forks import no_fork
from gradstore.runtime.threads import default_threads
from gradstore.values import frameworks, words
from gradstore.values.dtypes import Array, Spec, from_numpy
from gradstore.values.forms import Source
from gradstore.values.schema import Schema
from gradstore.values.tree import flatten

_Arrays = dict[str, Array]


@dataclass(frozen=True, slots=True)
class CompressorStats:
    """Totals since a Compressor was created or reset. Errors are relative L2, over the tensors with a lossy codec."""

    steps: int = 0
    raw_bytes: int = 0
    compressed_bytes: int = 0
    last_error: float = 0.0
    mean_error: float = 0.0

    @property
    def ratio(self) -> float:
        return compression_ratio(self.raw_bytes, self.compressed_bytes)


class Compressor:
    """Compresses one stream of gradients, step by step. Use it from one thread at a time.

    `codec` is a codec string, a codec object, or a dict from tensor names and patterns to codecs.
    `feedback="ef21"` encodes the difference from the previous step's decoded value; `feedback="residual"` adds the
    accumulated compression error to each step. The first `warmup` steps are exact. An invalid argument raises
    `InvalidInputError`. A Compressor can also be passed as `codec=` to `put` and `record`.

        compressor = Compressor("topk:ratio=0.01", feedback="residual")
        approximation = compressor.decompress(compressor.compress(grads).to_bytes())
    """

    def __init__(self, codec: CodecLike = "lossless", feedback: Feedback = None, *, warmup: int = 0) -> None:
        self._codec_for = codec_chooser(codec)
        if feedback not in (None, "ef21", "residual"):
            refuse("feedback", "'ef21', 'residual' or None", feedback)
        with suppress(TypeError):
            warmup = operator.index(warmup)
        self._codec, self._feedback, self._warmup = codec, feedback, IntRange(0).check("warmup", warmup)
        self.reset()

    @property
    def codec(self) -> CodecLike:
        return self._codec

    @property
    def feedback(self) -> Feedback:
        return self._feedback

    @property
    def warmup(self) -> int:
        return self._warmup

    def reset(self) -> None:
        """Forget all steps, and start the warm-up again."""
        self.stats = CompressorStats()
        # "sent" and "received" hold, for ef21, the decoded value of the last step compressed and decompressed.
        self._arrays: dict[str, _Arrays] = {"residuals": {}, "sent": {}, "received": {}}
        self._warm_parts: dict[str, _Arrays] = {}

    @property
    def residuals(self) -> Mapping[str, Array]:
        """The error that `feedback="residual"` has yet to send, by tensor name."""
        return MappingProxyType({name: read_only(each) for name, each in self._arrays["residuals"].items()})

    def compress(self, value: Any) -> Compressed:
        """Compress the next step: an array, or any tree that `put` accepts. A failure leaves the state unchanged."""
        with no_fork():
            flat, state = flatten(value), start_encoding(self, None)
            schema, sent, warm = Schema(flat.tokens), dict(self._arrays["sent"]), dict(self._warm_parts)
            if not all(state.codec_for(name).has_payload for name in schema.tensors):
                raise InvalidInputError("a fingerprint cannot be decompressed; use that codec with a store")
            arrays: list[CompressedTensor] = []
            jobs = (
                workers.Job(source.form.arrays[0].nbytes, partial(self._compress, state, name, source, sent, warm))
                for name, source in zip(schema.tensors, flat.tensors, strict=True)
            )
            workers.run(jobs, default_threads(), arrays.extend)
        compressed = Compressed(schema, flat.scalars, arrays)
        state.raw_bytes, state.coded_bytes = sum(spec.nbytes for spec in schema.arrays), compressed.nbytes
        self._arrays["sent"], self._warm_parts = sent, warm
        state.commit()
        return compressed

    def _compress(
        self, state: "EncodingState", name: str, source: Source, sent: _Arrays, warm: dict[str, _Arrays]
    ) -> list[CompressedTensor]:
        codec, specs = state.codec_for(name), source.form.arrays
        arrays = [words.flat_words(*pair) for pair in zip(source.load(), specs, strict=True)]
        if not (encoder.is_lossy(codec) and encoder.supports_lossy(source.form)):
            if self.feedback == "ef21" and encoder.supports_lossy(source.form):
                sent[name] = words.from_words(arrays[0].copy(), specs[0])
            exact = codec if isinstance(codec, TileCodec) else Lossless()
            return [
                CompressedTensor(spec, exact.id, 0.0, checksum(array, spec), exact.encode_array(array, spec))
                for array, spec in zip(arrays, specs, strict=True)
            ]
        [spec], [array] = specs, arrays
        digest = words.digest(array, spec) if encoder.needs_digest(codec) else b""
        base, residual = _words_if_matching(sent.get(name), spec), state.residual(name, spec)
        context = TensorContext(name, state.steps, digest, self.feedback, base, residual, warm.get(name, {}))
        coded = encoder.encode(codec, array, spec, context)
        state.record_tensor(name, spec, coded)
        if self.feedback == "ef21":
            sent[name] = words.from_words(coded.words, spec)
        if kept := {key: coded.parts[key] for key in getattr(codec, "warm_parts", ()) if key in coded.parts}:
            warm[name] = kept
        check = checksum(coded.words, spec)
        return [CompressedTensor(spec, coded.codec, coded.sums.relative_error, check, coded.chunks)]

    def decompress(self, compressed: Compressed | bytes, *, framework: frameworks.Framework = "numpy") -> Any:
        """Decode a `Compressed` or its bytes. Returns the array or tree, with arrays of `framework`.

        Under ef21 each step builds on the previous one, so decompress every step in order. A missed step raises
        `InvalidInputError`, and damaged bytes raise `CorruptError`.
        """
        if not isinstance(compressed, Compressed):
            compressed = Compressed.from_bytes(compressed)
        schema, make, received = compressed._schema, frameworks.builder(framework), dict(self._arrays["received"])
        decoded: dict[str, list[Array]] = {}

        def decode(name: str) -> None:
            form, indices = schema.tensors[name]
            decoded[name] = [self._decode(name, compressed._arrays[index]) for index in indices]
            if self.feedback == "ef21" and encoder.supports_lossy(form):
                received[name] = words.from_words(decoded[name][0].copy(), *form.arrays)

        jobs = (workers.Job(compressed[name]._spec.nbytes, partial(decode, name)) for name in compressed)
        workers.run(jobs, default_threads())
        leaves = {name: make(tensor.form, decoded[name]) for name, tensor in schema.tensors.items()}
        self._arrays["received"] = received
        return schema.build(leaves | dict(zip(schema.scalars, compressed._scalars, strict=True)))

    def _decode(self, name: str, tensor: CompressedTensor) -> Array:
        def is_correct(found: Array | None) -> bool:
            return found is not None and checksum(found, tensor._spec) == tensor._checksum

        known = [_words_if_matching(self._arrays[side].get(name), tensor._spec) for side in ("received", "sent")]
        if (known[0] is not None or not tensor.delta) and is_correct(decoded := tensor._decode(known[0])):
            return decoded
        for found in filter(is_correct, known):  # the last step was repeated, or this Compressor compressed it itself
            return np.array(found)
        if tensor.delta:
            raise InvalidInputError(
                f"{name!r} is a difference from a step that this Compressor has not just decompressed; "
                "create the Compressor with feedback='ef21', and decompress every step in order"
            )
        raise CorruptError(f"the codec {tensor.codec} decodes {name!r} to different values than at compression")

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole state, for `load_state_dict`. It is a tree that `put` accepts."""
        copies = {key: _numpy_copies(named) for key, named in self._arrays.items()}
        warm = {name: _numpy_copies(parts) for name, parts in self._warm_parts.items()}
        return {"feedback": self.feedback, "stats": asdict(self.stats), "warm": warm, **copies}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a `state_dict()`, whose arrays may be of any framework.

        Raises `InvalidInputError` if `state` is malformed or comes from a Compressor with another `feedback`.
        """
        try:
            feedback, stats = state["feedback"], CompressorStats(**state["stats"])
            stats = CompressorStats(*map(operator.index, astuple(stats)[:3]), *map(float, astuple(stats)[3:]))
            arrays = {key: _numpy_copies(state[key]) for key in self._arrays}
            warm = {name: _numpy_copies(parts) for name, parts in state["warm"].items()}
        except (TypeError, ValueError, KeyError, AttributeError) as error:
            raise InvalidInputError(f"this is not a Compressor's state_dict ({error!r})") from error
        if feedback != self.feedback:
            raise InvalidInputError(f"the state has feedback={feedback!r}, but this Compressor has {self.feedback!r}")
        self.stats, self._arrays, self._warm_parts = stats, arrays, warm

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Compressor, self.codec, self.feedback, warmup=self.warmup), (), self.state_dict()

    __setstate__ = load_state_dict

    def __repr__(self) -> str:
        return f"Compressor({self.codec!r}, feedback={self.feedback!r}, warmup={self.warmup})"


@dataclass
class EncodingState:
    """The codecs and feedback for encoding one value, and the sizes, errors and residuals that the encoding produces.

    The Compressor, if there is one, changes only in `commit`, so a failed put loses no residual.
    """

    codec_for: Callable[[str], Codec]
    feedback: Feedback = None
    compressor: Compressor | None = None
    steps: int = 0  # how many values the Compressor has encoded before this one
    raw_bytes: int = 0
    coded_bytes: int = 0
    _new_residuals: _Arrays = field(default_factory=dict)
    _norms: dict[str, tuple[float, float]] = field(default_factory=dict)

    def residual(self, name: str, spec: Spec) -> Array | None:
        """The flat residual that earlier steps left for a tensor."""
        if not self.compressor or (residual := self.compressor._arrays["residuals"].get(name)) is None:
            return None
        if residual.shape != spec.shape:
            raise InvalidInputError(
                f"{name!r} has the shape {spec.shape}, but its residual has {residual.shape}; reset() the Compressor"
            )
        return residual.astype(floats.working_type(spec.dtype), copy=False).reshape(-1)

    def record_error(self, name: str, norm: float, error: float) -> None:
        """Record the L2 norms of a tensor with a lossy codec and of its error."""
        self._norms[name] = norm, error

    def record_tensor(self, name: str, spec: Spec, encoded: EncodedTensor) -> None:
        sums = encoded.sums
        self.record_error(name, math.sqrt(sums.xx) * sums.unit, math.sqrt(sums.squared_error) * sums.unit)
        if encoded.residual is not None:
            self._new_residuals[name] = encoded.residual.reshape(spec.shape)

    def commit(self) -> None:
        """Advance the Compressor by one step. Call this once the value is safely stored."""
        if not self.compressor:
            return
        old, pairs = self.compressor.stats, [self._norms[name] for name in sorted(self._norms)]
        error = floats.relative(math.hypot(*(error for _, error in pairs)), math.hypot(*(norm for norm, _ in pairs)))
        mean = (old.mean_error * old.steps + error) / (old.steps + 1)
        raw, coded = old.raw_bytes + self.raw_bytes, old.compressed_bytes + self.coded_bytes
        self.compressor._arrays["residuals"] |= self._new_residuals
        self.compressor.stats = CompressorStats(old.steps + 1, raw, coded, error, mean)


def start_encoding(codec: CodecLike | Compressor, feedback: Feedback) -> EncodingState:
    """Validate the `codec=` and `feedback=` arguments of a put, and return the state for encoding its value."""
    if not isinstance(codec, Compressor):
        if feedback == "residual":
            raise InvalidInputError(
                "feedback='residual' has to remember what each step lost: "
                "pass codec=gradstore.Compressor(codec, feedback='residual'), the same one at each step"
            )
        if feedback not in (None, "ef21"):
            refuse("feedback", "'ef21' or None", feedback)
        return EncodingState(codec_chooser(codec), feedback)
    if feedback not in (None, codec.feedback):
        raise InvalidInputError(f"feedback={feedback!r:.80} contradicts {codec!r}; give it to the Compressor alone")
    is_warming_up = codec.stats.steps < codec.warmup

    def codec_for(name: str) -> Codec:
        chosen = codec._codec_for(name)
        return Lossless() if is_warming_up and encoder.is_lossy(chosen) else chosen

    return EncodingState(codec_for, codec.feedback, codec, codec.stats.steps)


def _words_if_matching(array: Array | None, spec: Spec) -> Array | None:
    """The flat words of `array`, if it has the dtype and shape of `spec`."""
    if array is None or Spec(from_numpy(array.dtype), array.shape) != spec:
        return None
    return words.flat_words(array, spec)


def _numpy_copies(named: Mapping[str, Any]) -> _Arrays:
    copies = {}
    for name, leaf in named.items():
        if not (source := frameworks.source(leaf)) or source.form.layout != "dense":
            raise TypeError(f"{name!r} is not a dense array")
        [spec], [array] = source.form.arrays, source.load()
        copies[name] = words.from_words(words.flat_words(array, spec).copy(), spec)
    return copies
