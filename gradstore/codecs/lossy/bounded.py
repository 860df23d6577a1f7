"""The codec `bounded`."""

import math
from dataclasses import dataclass

import numpy as np

from gradstore.codecs import options
from gradstore.codecs.lossless.probes import positions
from gradstore.codecs.lossy.base import BASE, Hints, LossyCodec, Parts, Shape, part
from gradstore.errors import CorruptError
from gradstore.values.dtypes import Array

MAX_POINT = 2.0**52
SAMPLE = 1024
MIN_GAIN_BITS = 0.25  # a value; a chain of bases makes a cold get slower


@dataclass(frozen=True, kw_only=True)
class Bounded(LossyCodec):
    """Every value comes back within `abs` of itself, or within `rel` times its own magnitude.

    Values move to the nearest point of a grid, so errors never add up along a chain. Parts: the `codes`, which
    number those points, less the base's where that pays; and the grid's `step`, or for `rel` its `stride`
    through the bits of a float, with `width`, `centre` and `negative`.
    """

    abs: float | None = None
    rel: float | None = None

    id = "bounded"
    contractive = predicts = _promises_error = True

    def __post_init__(self) -> None:
        name = options.one_of(self, "abs", "rel")
        options.positive(self, name, most=1 if name == "rel" else math.inf)

    def compress(self, values: Array, hints: Hints) -> Parts:
        if self.rel:
            stride = max(int(2 * self.rel * 2 ** np.finfo(values.dtype).nmant), 1)
            grid = {"stride": np.array(stride), "width": np.array(values.itemsize)}
        else:
            grid = {"step": np.array(2 * (self.abs or 0))}
        points, negative = _points(values, grid), np.signbit(values)
        extra = {}
        if hints.base is not None:
            moves, sample = points - _points(hints.base, grid), positions(values.size, SAMPLE)
            if _bits(moves.flat[sample]) + MIN_GAIN_BITS < _bits(points.flat[sample]):
                points, negative, extra = moves, negative ^ np.signbit(hints.base), {BASE: hints.base}
        if self.rel:
            centre = np.array(np.median(points.flat[positions(values.size, SAMPLE)])).astype(np.int64)
            points, extra = points - centre, extra | {"centre": centre, "negative": negative}
        return {"codes": points, **grid, **extra}

    @staticmethod
    def decompress(parts: Parts, shape: Shape) -> Array:
        points = part(parts, "codes", "i", shape).astype(np.int64)
        if BASE in parts:
            points += _points(parts[BASE], parts)
        if "step" in parts:
            return np.asarray(points * part(parts, "step", "f", ()).astype(np.float64))
        negative, width = part(parts, "negative", "b", shape), int(part(parts, "width", "i", ()))
        if width not in (4, 8):
            raise CorruptError(f"its floats have {width} bytes")
        bits = (points + part(parts, "centre", "i", ())) * int(part(parts, "stride", "i", ()))
        magnitudes = np.asarray(bits).astype(f"i{width}").view(f"f{width}")
        return np.where(negative ^ (BASE in parts and np.signbit(parts[BASE])), -magnitudes, magnitudes)

    def _misses(self, values: Array, decoded: Array) -> Array:
        wide = values.astype(np.float64)
        return np.asarray(~(np.abs(decoded - wide) <= (self.abs or (self.rel or 0) * np.abs(wide))))


def _points(values: Array, grid: Parts) -> Array:
    """The number of the grid point nearest to each value."""
    if "step" in grid:
        quotients = values / part(grid, "step", "f", ()).astype(np.float64)
        return np.asarray(np.rint(np.clip(quotients, -MAX_POINT, MAX_POINT)), np.int64)
    stride = int(part(grid, "stride", "i", ()))  # a float's bits are nearly its logarithm
    return np.asarray((np.asarray(np.abs(values)).view(f"i{values.itemsize}").astype(np.int64) + stride // 2) // stride)


def _bits(codes: Array) -> float:
    """Roughly the entropy of each."""
    return float(np.log2(1 + 2 * np.abs(codes - np.median(codes))).mean())
