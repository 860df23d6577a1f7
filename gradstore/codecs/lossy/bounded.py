from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from gradstore.codecs.base import FloatRange
from gradstore.codecs.lossless.probes import positions
from gradstore.codecs.lossy.base import BASE, Hints, LossyCodec, Parts, Shape, part
from gradstore.errors import CorruptError
from gradstore.values.dtypes import Array

MAX_POINT = 2.0**52
SAMPLE = 1024
MIN_GAIN_BITS = 0.25  # the bits per value that a base must save, because a chain of bases slows a cold get


@dataclass(frozen=True, kw_only=True)
class Bounded(LossyCodec):
    """Bounds the error of every value: by `abs`, or by `rel` times its magnitude. Example: `"bounded:abs=1e-4"`.

    Values are rounded to a grid, so errors never accumulate along a chain of bases. Parts: `codes`, the grid points'
    numbers, minus the base's if that saves space. With `abs`, also the grid's `step`. With `rel` the grid is uniform in
    a float's bits: its spacing is `stride`, and `width`, `centre` and `negative` give the float size, offset and signs.
    """

    abs: Annotated[float | None, FloatRange()] = None
    rel: Annotated[float | None, FloatRange(1)] = None

    id = "bounded"
    contractive = predicts = _bounds_error = True

    def __post_init__(self) -> None:
        self._require_either("abs", "rel")
        super().__post_init__()

    def compress(self, values: Array, hints: Hints) -> Parts:
        if self.rel:
            stride = max(int(2 * self.rel * 2 ** np.finfo(values.dtype).nmant), 1)
            grid = {"stride": np.array(stride), "width": np.array(values.itemsize)}
        else:
            grid = {"step": np.array(2 * (self.abs or 0))}
        points, negative = _points(values, grid), np.signbit(values)
        extra = {}
        if hints.base is not None:
            differences, sample = points - _points(hints.base, grid), positions(values.size, SAMPLE)
            if _bits(differences.flat[sample]) + MIN_GAIN_BITS < _bits(points.flat[sample]):
                points, negative, extra = differences, negative ^ np.signbit(hints.base), {BASE: hints.base}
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
            raise CorruptError(f"a bounded payload has floats of {width} bytes")
        bits = (points + part(parts, "centre", "i", ())) * int(part(parts, "stride", "i", ()))
        magnitudes = np.asarray(bits).astype(f"i{width}").view(f"f{width}")
        return np.where(negative ^ (BASE in parts and np.signbit(parts[BASE])), -magnitudes, magnitudes)

    def _violations(self, values: Array, decoded: Callable[[], Array]) -> Array:
        wide = values.astype(np.float64)
        return np.asarray(~(np.abs(decoded() - wide) <= (self.abs or (self.rel or 0) * np.abs(wide))))


def _points(values: Array, grid: Parts) -> Array:
    """The number of the grid point nearest to each value."""
    if "step" in grid:
        quotients = values / part(grid, "step", "f", ()).astype(np.float64)
        return np.asarray(np.rint(np.clip(quotients, -MAX_POINT, MAX_POINT)), np.int64)
    stride = int(part(grid, "stride", "i", ()))  # a float's bits are nearly its logarithm
    return np.asarray((np.asarray(np.abs(values)).view(f"i{values.itemsize}").astype(np.int64) + stride // 2) // stride)


def _bits(codes: Array) -> float:
    """A rough estimate of the entropy per code."""
    return float(np.log2(1 + 2 * np.abs(codes - np.median(codes))).mean())
