"""Measure codecs on the user's own gradients. Each codec gets a temporary store."""

import math
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from time import perf_counter
from typing import Any

from gradstore.codecs.base import Codec
from gradstore.codecs.compressor import Compressor
from gradstore.codecs.lossy.encoder import Feedback
from gradstore.codecs.lossy.floats import LARGEST, relative
from gradstore.codecs.registry import parse_codec
from gradstore.errors import InvalidInputError
from gradstore.history.content import TensorInfo
from gradstore.history.walk import Progress, check_progress
from gradstore.store import Store

__all__ = ["Comparison", "compare"]

DEFAULT_CODECS = (
    *("lossless", "cast:dtype=bfloat16", "cast:dtype=float8_e4m3fn", *(f"quantize:bits={bits}" for bits in (8, 4, 2))),
    *("qsgd:levels=256", "sign", "ternary", "natural", "codebook:bins=16", "topk:ratio=0.1", "topk:ratio=0.01"),
    *("threshold:value={rms:.2g}", "randomk:ratio=0.01", "powersgd:rank=4", "sketch:ratio=0.1"),
    *("bounded:abs={tenth:.2g}", "bounded:rel=0.01", "adaptive:error=0.1", "adaptive:error=0.01"),
)


@dataclass(frozen=True, slots=True)
class Comparison:
    """One codec's results over all steps."""

    codec: str
    raw_bytes: int
    stored_bytes: int
    """Includes the versions' nodes."""
    bits_per_value: float
    error: float
    """The L2 error relative to the norm, over all float tensors."""
    put_bytes_per_second: float
    get_bytes_per_second: float
    """Both speeds are in raw bytes, at the median step. Reading is measured with `Store.replay`."""


def compare(
    steps: Sequence[Any],
    codecs: Iterable[Codec | str] | None = None,
    *,
    feedback: Feedback = None,
    progress: Progress | None = None,
) -> list[Comparison]:
    """Store `steps`, a list of consecutive gradients, with each codec, and return each codec's size, error and speed.

    `codecs` defaults to `lossless` and every lossy codec at common settings, with thresholds scaled to the first
    step. `feedback` is as in `Compressor`. Raises InvalidInputError for an unknown codec, or one without a payload.

        compare([gradient_1, gradient_2], ["lossless", "topk:ratio=0.01"])
    """
    check_progress(progress)
    if not isinstance(steps, list | tuple) or not steps:
        raise InvalidInputError("compare takes a list of one or more gradients; for a single one, pass [gradient]")
    names = _default_codecs(steps[0]) if codecs is None else [codecs] if isinstance(codecs, Codec | str) else codecs
    if isinstance(names, Mapping) or not isinstance(names, Iterable):
        raise InvalidInputError(
            f"codecs must be a list of codecs, each of which applies to all tensors, not {codecs!r:.80}"
        )
    chosen, results = list(map(parse_codec, names)), []
    if without_payload := [codec for codec in chosen if not codec.has_payload]:
        raise InvalidInputError(f"a {without_payload[0]} has no values to compare")
    for codec in chosen:
        results.append(_measure(steps, codec, feedback))
        if progress:
            progress(len(results), len(chosen))
    return results


def _default_codecs(value: Any) -> list[str]:
    with tempfile.TemporaryDirectory() as folder, Store(folder) as store:
        tensors = _float_tensors(store.info(store.put(value, codec="fingerprint")).tensors.values())
    count = sum(math.prod(tensor.shape) for tensor in tensors)
    rms = min(max(math.hypot(*(tensor.norm for tensor in tensors)) / math.sqrt(count or 1), 1e-300), 1e300)
    return [codec.format(rms=rms, tenth=rms / 10) for codec in DEFAULT_CODECS]


def _float_tensors(tensors: Iterable[TensorInfo]) -> list[TensorInfo]:
    return [tensor for tensor in tensors if tensor.dtype in LARGEST]


def _measure(steps: Sequence[Any], codec: Codec, feedback: Feedback) -> Comparison:
    with tempfile.TemporaryDirectory() as folder, Store(folder) as store:
        if len(steps) < 3:  # warm up: with so few steps, the median would include compiling the kernels
            with Store(f"{folder}/.warm") as other:
                other.get(other.put(steps[0], codec=codec))
        compressor, times = Compressor(codec, feedback), [perf_counter()]
        for step in steps:
            store.put(step, ref="run", codec=compressor)
            times.append(perf_counter())
        put_seconds = _median_interval(times)
        get_seconds = _median_interval([perf_counter(), *(perf_counter() for _ in store.replay("run"))])
        tensors = [tensor for version in store.log("run") for tensor in version.tensors.values()]
        usage = store.stats("run").total
    errors = (each.error * each.norm if each.norm else each.max_error for each in _float_tensors(tensors))
    error = relative(math.hypot(*errors), math.hypot(*(each.norm for each in _float_tensors(tensors))))
    bits = 8 * usage.stored_bytes / max(sum(math.prod(tensor.shape) for tensor in tensors), 1)
    step_bytes = usage.raw_bytes / len(steps)
    return Comparison(
        str(codec), usage.raw_bytes, usage.stored_bytes, bits, error, step_bytes / put_seconds, step_bytes / get_seconds
    )


def _median_interval(times: list[float]) -> float:
    return median(after - before for before, after in pairwise(times))
