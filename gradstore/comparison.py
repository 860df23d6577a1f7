"""Try codecs on the user's own gradients, each in a store of its own that is then thrown away."""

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

USUAL = (
    *("lossless", "cast:dtype=bfloat16", "cast:dtype=float8_e4m3fn", *(f"quantize:bits={bits}" for bits in (8, 4, 2))),
    *("qsgd:levels=256", "sign", "ternary", "natural", "codebook:bins=16", "topk:ratio=0.1", "topk:ratio=0.01"),
    *("threshold:value={rms:.2g}", "randomk:ratio=0.01", "powersgd:rank=4", "sketch:ratio=0.1"),
    *("bounded:abs={tenth:.2g}", "bounded:rel=0.01", "adaptive:error=0.1", "adaptive:error=0.01"),
)


@dataclass(frozen=True, slots=True)
class Comparison:
    """How one codec did over all steps."""

    codec: str
    raw_bytes: int
    stored_bytes: int
    """With the versions' nodes."""
    bits_per_value: float
    error: float
    """The L2 error relative to the norm, over all float tensors."""
    put_bytes_per_second: float
    get_bytes_per_second: float
    """Both of raw bytes, at the median step. The get is `replay`'s."""


def compare(
    steps: Sequence[Any],
    codecs: Iterable[Codec | str] | None = None,
    *,
    feedback: Feedback = None,
    progress: Progress | None = None,
) -> list[Comparison]:
    """Put `steps`, a list of consecutive gradients, through each codec.

    By default those are `lossless` and each lossy codec at usual settings, with thresholds scaled to the first step.
    """
    check_progress(progress)
    if not isinstance(steps, list | tuple) or not steps:
        raise InvalidInputError("compare takes a list of one or more gradients; for a single one, pass [gradient]")
    names = _usual(steps[0]) if codecs is None else [codecs] if isinstance(codecs, Codec | str) else codecs
    if isinstance(names, Mapping) or not isinstance(names, Iterable):
        raise InvalidInputError(f"codecs must be a list of codecs, each for all tensors, not {codecs!r:.80}")
    chosen, results = list(map(parse_codec, names)), []
    if bare := [codec for codec in chosen if not codec.has_payload]:
        raise InvalidInputError(f"a {bare[0]} has no values to compare")
    for codec in chosen:
        results.append(_try(steps, codec, feedback))
        if progress:
            progress(len(results), len(chosen))
    return results


def _usual(value: Any) -> list[str]:
    with tempfile.TemporaryDirectory() as folder, Store(folder) as store:
        tensors = _floats(store.info(store.put(value, codec="fingerprint")).tensors.values())
    count = sum(math.prod(tensor.shape) for tensor in tensors)
    rms = min(max(math.hypot(*(tensor.norm for tensor in tensors)) / math.sqrt(count or 1), 1e-300), 1e300)
    return [codec.format(rms=rms, tenth=rms / 10) for codec in USUAL]


def _floats(tensors: Iterable[TensorInfo]) -> list[TensorInfo]:
    return [tensor for tensor in tensors if tensor.dtype in LARGEST]


def _try(steps: Sequence[Any], codec: Codec, feedback: Feedback) -> Comparison:
    with tempfile.TemporaryDirectory() as folder, Store(folder) as store:
        if len(steps) < 3:  # too few for the median to leave out the first, which loads and compiles kernels
            with Store(f"{folder}/.warm") as other:
                other.get(other.put(steps[0], codec=codec))
        compressor, moments = Compressor(codec, feedback), [perf_counter()]
        for step in steps:
            store.put(step, ref="run", codec=compressor)
            moments.append(perf_counter())
        put_seconds = _median_gap(moments)
        get_seconds = _median_gap([perf_counter(), *(perf_counter() for _ in store.replay("run"))])
        tensors = [tensor for version in store.log("run") for tensor in version.tensors.values()]
        usage = store.stats("run").total
    errors = (each.error * each.norm if each.norm else each.max_error for each in _floats(tensors))
    error = relative(math.hypot(*errors), math.hypot(*(each.norm for each in _floats(tensors))))
    bits = 8 * usage.stored_bytes / max(sum(math.prod(tensor.shape) for tensor in tensors), 1)
    step_bytes = usage.raw_bytes / len(steps)
    return Comparison(
        str(codec), usage.raw_bytes, usage.stored_bytes, bits, error, step_bytes / put_seconds, step_bytes / get_seconds
    )


def _median_gap(moments: list[float]) -> float:
    return median(after - before for before, after in pairwise(moments))
