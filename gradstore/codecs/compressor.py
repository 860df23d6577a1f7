"""A codec with a memory: error feedback, warm-up and statistics, with a store or without one."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import asdict, astuple, dataclass, field
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np

from gradstore.codecs.base import Codec, TileCodec
from gradstore.codecs.delta import compression_ratio
from gradstore.codecs.envelope import CHECK_BYTES
from gradstore.codecs.exact import exact_chunks
from gradstore.codecs.lossless import Lossless
from gradstore.codecs.lossy import encoder, floats
from gradstore.codecs.lossy.encoder import EncodedTensor, Feedback, TensorContext
from gradstore.codecs.registry import CodecLike, codec_chooser
from gradstore.codecs.standalone import Compressed, CompressedTensor
from gradstore.codecs.tiles import read_only
from gradstore.errors import CorruptError, InvalidInputError
from gradstore.runtime import workers
from gradstore.runtime.forks import no_fork
from gradstore.runtime.threads import default_threads
from gradstore.values import frameworks, words
from gradstore.values.dtypes import Array, Spec, from_numpy
from gradstore.values.forms import Source
from gradstore.values.frameworks import Framework
from gradstore.values.schema import Schema
from gradstore.values.tree import flatten


@dataclass(frozen=True, slots=True)
class CompressorStats:
    """Since the start or the last `reset`. Errors are relative L2, over the tensors that have a lossy codec."""

    steps: int = 0
    raw_bytes: int = 0
    compressed_bytes: int = 0
    last_error: float = 0.0
    mean_error: float = 0.0

    @property
    def ratio(self) -> float:
        return compression_ratio(self.raw_bytes, self.compressed_bytes)


@dataclass
class EncodingState:
    codec_for: Callable[[str], Codec]
    feedback: Feedback = None
    residuals: Mapping[str, Array] = field(default_factory=dict)
    compressor: "Compressor | None" = None
    steps: int = 0
    """How many values the same Compressor has coded."""

    raw_bytes: int = 0
    coded_bytes: int = 0
    new_residuals: dict[str, Array] = field(default_factory=dict)
    _norms: dict[str, tuple[float, float]] = field(default_factory=dict)

    def residual(self, name: str, spec: Spec) -> Array | None:
        """The flat residual that is carried for a tensor."""
        if (residual := self.residuals.get(name)) is None:
            return None
        if residual.shape != spec.shape:
            raise InvalidInputError(
                f"{name!r} has the shape {spec.shape}, but its residual has {residual.shape}; reset() the Compressor"
            )
        return residual.astype(floats.working_type(spec.dtype), copy=False).reshape(-1)

    def record_error(self, name: str, norm: float, error: float, residual: Array | None = None) -> None:
        """Of a tensor that a lossy codec was applied to: its L2 norm and that of its error."""
        self._norms[name] = norm, error
        if residual is not None:
            self.new_residuals[name] = residual

    def record_tensor(self, name: str, spec: Spec, message: EncodedTensor) -> None:
        sums, residual = message.sums, None if message.residual is None else message.residual.reshape(spec.shape)
        self.record_error(name, math.sqrt(sums.xx) * sums.unit, math.sqrt(sums.squared_error) * sums.unit, residual)

    @property
    def error(self) -> float:
        """The relative L2 error over all those tensors."""
        pairs = [self._norms[name] for name in sorted(self._norms)]
        return floats.relative(math.hypot(*(error for _, error in pairs)), math.hypot(*(norm for norm, _ in pairs)))

    def commit(self) -> None:
        if self.compressor:
            self.compressor._advance(self)


class Compressor:
    """Compresses one stream of gradients, step after step, from one thread at a time.

    `feedback="ef21"` codes the difference from what the step before decoded to. `feedback="residual"` adds to each
    step what the ones before it lost. The first `warmup` steps are exact.

    It also serves as `codec=` in `put` and `record`.
    """

    def __init__(self, codec: CodecLike = "lossless", feedback: Feedback = None, *, warmup: int = 0) -> None:
        self._codec_for = codec_chooser(codec)
        if feedback not in (None, "ef21", "residual"):
            raise InvalidInputError(f"feedback must be 'ef21', 'residual' or None, not {feedback!r:.80}")
        if not hasattr(warmup, "__index__") or warmup < 0:
            raise InvalidInputError(f"warmup must be a number of steps from 0 up, not {warmup!r:.80}")
        self._codec, self._feedback, self._warmup = codec, feedback, int(warmup)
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
        """Forget all steps, and begin the warm-up again."""
        self.stats = CompressorStats()
        self._arrays: dict[str, dict[str, Array]] = {"residuals": {}, "sent": {}, "received": {}}
        self._warm: dict[str, dict[str, Array]] = {}

    @property
    def residuals(self) -> Mapping[str, Array]:
        """By tensor name, what `feedback="residual"` still has to send."""
        return MappingProxyType({name: read_only(each) for name, each in self._arrays["residuals"].items()})

    def compress(self, value: Any) -> Compressed:
        """The next step: an array, or any tree that `put` takes."""
        with no_fork():
            flat, coding = flatten(value), start_encoding(self, None)
            schema, sent, warm = Schema(flat.tokens), dict(self._arrays["sent"]), dict(self._warm)
            arrays: list[CompressedTensor] = []
            jobs = (
                workers.Job(source.form.arrays[0].nbytes, partial(self._compress, coding, name, source, sent, warm))
                for name, source in zip(schema.tensors, flat.tensors, strict=True)
            )
            workers.run(jobs, default_threads(), arrays.extend)
        compressed = Compressed(schema, flat.scalars, arrays)
        coding.raw_bytes, coding.coded_bytes = sum(spec.nbytes for spec in schema.arrays), compressed.nbytes
        self._arrays["sent"], self._warm = sent, warm
        coding.commit()
        return compressed

    def _compress(
        self,
        coding: EncodingState,
        name: str,
        source: Source,
        sent: dict[str, Array],
        warm: dict[str, dict[str, Array]],
    ) -> list[CompressedTensor]:
        codec, specs = coding.codec_for(name), source.form.arrays
        if not codec.has_payload:
            raise InvalidInputError(f"a {codec.id} cannot be decompressed; it is for a store")
        arrays = [words.flat_words(*pair) for pair in zip(source.load(), specs, strict=True)]
        digests = list(map(words.digest, arrays, specs))
        if not (encoder.is_lossy(codec) and encoder.supports_lossy(source.form)):
            if self.feedback == "ef21" and encoder.supports_lossy(source.form):
                sent[name] = words.from_words(arrays[0].copy(), specs[0])
            exact = codec if isinstance(codec, TileCodec) else Lossless()
            return [
                CompressedTensor(spec, exact.id, 0.0, digest[:CHECK_BYTES], exact_chunks(array, spec, exact))
                for array, spec, digest in zip(arrays, specs, digests, strict=True)
            ]
        [spec], base = specs, _words_if_fit(sent.get(name), specs[0])
        situation = TensorContext(
            name, self.stats.steps, digests[0], self.feedback, base, coding.residual(name, spec), warm.get(name, {})
        )
        coded = encoder.encode(codec, arrays[0], spec, situation)
        coding.record_tensor(name, spec, coded)
        if self.feedback == "ef21":
            sent[name] = words.from_words(coded.words, spec)
        if kept := {key: coded.parts[key] for key in getattr(codec, "warm_parts", ()) if key in coded.parts}:
            warm[name] = kept
        check = words.digest(coded.words, spec)[:CHECK_BYTES]
        return [CompressedTensor(spec, coded.codec, coded.sums.relative_error, check, coded.chunks)]

    def decompress(self, compressed: Compressed | bytes, *, framework: Framework = "numpy") -> Any:
        """The value that `compressed` stands for. Under ef21 it builds on the step before, so give each in its turn."""
        if not isinstance(compressed, Compressed):
            compressed = Compressed.from_bytes(compressed)
        schema, make, received = compressed._schema, frameworks.builder(framework), dict(self._arrays["received"])
        decoded: dict[str, list[Array]] = {}

        def decode(name: str) -> None:
            form, places = schema.tensors[name]
            decoded[name] = [self._decode(name, compressed._arrays[place]) for place in places]
            if self.feedback == "ef21" and encoder.supports_lossy(form):
                received[name] = words.from_words(decoded[name][0].copy(), *form.arrays)

        sizes = {name: schema.arrays[tensor.arrays[0]].nbytes for name, tensor in schema.tensors.items()}
        workers.run((workers.Job(size, partial(decode, name)) for name, size in sizes.items()), default_threads())
        leaves = {name: make(tensor.form, decoded[name]) for name, tensor in schema.tensors.items()}
        self._arrays["received"] = received
        return schema.build(leaves | dict(zip(schema.scalars, compressed._scalars, strict=True)))

    def _decode(self, name: str, tensor: CompressedTensor) -> Array:
        def is_right(found: Array | None) -> bool:
            return found is not None and words.digest(found, tensor._spec)[:CHECK_BYTES] == tensor._check

        known = [_words_if_fit(self._arrays[side].get(name), tensor._spec) for side in ("received", "sent")]
        if (known[0] is not None or not tensor.delta) and is_right(decoded := tensor._decode(known[0])):
            return decoded
        for found in filter(is_right, known):  # the last step again, or one that this Compressor made itself
            return np.array(found)
        if tensor.delta:
            raise InvalidInputError(
                f"{name!r} is a difference from a step that this Compressor has not just decompressed; "
                "make it with feedback='ef21', and give it every step in order"
            )
        raise CorruptError(f"the codec {tensor.codec} decodes {name!r} to other values than when it was compressed")

    def state_dict(self) -> dict[str, Any]:
        """All that it remembers, as a value that `put` takes."""
        copies = {key: {name: each.copy() for name, each in named.items()} for key, named in self._arrays.items()}
        warm = {name: {key: each.copy() for key, each in parts.items()} for name, parts in self._warm.items()}
        return {"feedback": self.feedback, "stats": asdict(self.stats), "warm": warm, **copies}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Its arrays may be of any framework."""
        try:
            feedback, stats = state["feedback"], CompressorStats(**state["stats"])
            stats = CompressorStats(*map(operator.index, astuple(stats)[:3]), *map(float, astuple(stats)[3:]))
            arrays = {key: _numpy_copies(state[key]) for key in self._arrays}
            warm = {name: _numpy_copies(parts) for name, parts in state["warm"].items()}
        except (TypeError, ValueError, KeyError, AttributeError) as error:
            raise InvalidInputError(f"this is not a Compressor's state_dict ({error!r})") from error
        if feedback != self.feedback:
            raise InvalidInputError(f"the state is of feedback={feedback!r}, but this Compressor has {self.feedback!r}")
        self.stats, self._arrays, self._warm = stats, arrays, warm

    def _advance(self, coding: EncodingState) -> None:
        old, error = self.stats, coding.error
        self._arrays["residuals"] |= coding.new_residuals
        mean = (old.mean_error * old.steps + error) / (old.steps + 1)
        raw, coded = old.raw_bytes + coding.raw_bytes, old.compressed_bytes + coding.coded_bytes
        self.stats = CompressorStats(old.steps + 1, raw, coded, error, mean)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Compressor, self.codec, self.feedback, warmup=self.warmup), (), self.state_dict()

    __setstate__ = load_state_dict

    def __repr__(self) -> str:
        return f"Compressor({self.codec!r}, feedback={self.feedback!r}, warmup={self.warmup})"


def start_encoding(codec: CodecLike | Compressor, feedback: Feedback) -> EncodingState:
    """What `codec=` and `feedback=` ask of the next value."""
    if not isinstance(codec, Compressor):
        if feedback == "residual":
            raise InvalidInputError(
                "feedback='residual' has to remember what each step lost: "
                "pass codec=gradstore.Compressor(codec, feedback='residual'), the same one at each step"
            )
        if feedback not in (None, "ef21"):
            raise InvalidInputError(f"feedback must be 'ef21' or None, not {feedback!r:.80}")
        return EncodingState(codec_chooser(codec), feedback)
    if feedback not in (None, codec.feedback):
        raise InvalidInputError(f"feedback={feedback!r:.80} contradicts {codec!r}; give it to the Compressor alone")

    def codec_for(name: str) -> Codec:
        chosen = codec._codec_for(name)
        return Lossless() if is_warming and encoder.is_lossy(chosen) else chosen

    is_warming = codec.stats.steps < codec.warmup
    return EncodingState(codec_for, codec.feedback, codec._arrays["residuals"], codec, codec.stats.steps)


def _words_if_fit(array: Array | None, spec: Spec) -> Array | None:
    is_fit = array is not None and Spec(from_numpy(array.dtype), array.shape) == spec
    return words.flat_words(array, spec) if array is not None and is_fit else None


def _numpy_copies(named: Mapping[str, Any]) -> dict[str, Array]:
    copies = {}
    for name, leaf in named.items():
        if not (source := frameworks.source(leaf)) or source.form.layout != "dense":
            raise TypeError(f"{name!r} is no dense array")
        [spec], [array] = source.form.arrays, source.load()
        copies[name] = words.from_words(words.flat_words(array, spec).copy(), spec)
    return copies
