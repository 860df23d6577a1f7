"""Convert between a tensor's words and the floats that lossy codecs work on, and measure errors without overflow."""

import math
from typing import NamedTuple

import numpy as np

from gradstore.codecs.lossy.pieces import in_pieces
from gradstore.codecs.tiles import read_only
from gradstore.runtime.deferred import deferred_kernel, deferred_summing_kernel
from gradstore.values.dtypes import Array, DType

LARGEST = {
    "float16": 65504.0,
    "bfloat16": (2 - 2**-7) * 2.0**127,
    "float32": float(np.finfo(np.float32).max),
    "float64": float(np.finfo(np.float64).max),
}
"""The dtypes that lossy codecs apply to, with the largest finite value of each."""


def working_type(dtype: DType) -> type[np.floating]:
    return np.float64 if dtype.name == "float64" else np.float32


def widen(words: Array, dtype: DType) -> Array:
    """Convert flat words exactly to float32 or float64. The result may be a view of `words`."""
    if dtype.itemsize > 2:
        return words.view(dtype.numpy)
    source, values = read_only(words), np.empty(len(words), np.float32)
    if dtype.name == "bfloat16":
        in_pieces(lambda piece: _from_bfloat16(source[piece], values[piece].view(np.uint32)), len(words))
    else:
        in_pieces(lambda piece: np.copyto(values[piece], source[piece].view(np.float16)), len(words))
    return values


def narrow(values: Array, dtype: DType) -> Array:
    """Round to the words of the nearest finite values, ties to even. This may overwrite `values` and return a view."""
    most = values.dtype.type(LARGEST[dtype.name])
    words = values.view(dtype.word) if values.itemsize == dtype.itemsize else np.empty(len(values), dtype.word)
    if dtype.name == "bfloat16":
        in_pieces(lambda piece: _to_bfloat16(values[piece], most, words[piece]), len(values))
    else:
        in_pieces(lambda piece: values[piece].clip(-most, most, out=words[piece].view(dtype.numpy)), len(values))
    return words


def is_finite(values: Array) -> bool:
    return all(in_pieces(lambda piece: np.isfinite(values[piece]).all(), len(values)))


def saturated(values: Array) -> Array:
    """Replace infinities in `values` by the largest finite value of the same sign, in place."""
    most = np.finfo(values.dtype).max
    return np.clip(values, -most, most, out=values)


def largest(values: Array) -> float:
    """The largest magnitude. It is NaN or infinite if any value is."""
    return abs(max(float(values.max()), -float(values.min())))


def unit_of(magnitude: float) -> float:
    """A power of two to divide by, so that squares and sums neither overflow nor underflow."""
    return math.ldexp(1.0, min(max(math.frexp(magnitude)[1], -1000), 1000))


class Sums(NamedTuple):
    """The dot products and squared error of `x / unit` and `y / unit`, and the largest error between x and y."""

    unit: float
    xx: float
    xy: float
    yy: float
    squared_error: float
    max_error: float

    @property
    def relative_error(self) -> float:
        return relative(math.sqrt(self.squared_error), math.sqrt(self.xx))


def sums(x: Array, y: Array, y_dtype: DType | None = None) -> Sums:
    """With `y_dtype`, `y` holds words of that dtype. They are widened piece by piece, which needs little memory."""
    unit = unit_of(largest(x)) if x.dtype == np.float64 else 1.0

    def measure(at: slice) -> tuple[float, ...]:
        return _sums(read_only(x[at]), read_only(widen(y[at], y_dtype) if y_dtype else y[at]), 1 / unit)

    xx, xy, yy, squared_error, max_error = zip(*in_pieces(measure, len(x)), strict=True)
    return Sums(unit, sum(xx), sum(xy), sum(yy), sum(squared_error), max(max_error) * unit)


def relative(error: float, norm: float) -> float:
    return error / norm if norm else math.inf if error else 0.0


@deferred_kernel
def _from_bfloat16(words: Array, bits: Array) -> None:
    for i in range(len(words)):
        bits[i] = np.uint32(words[i]) << 16


@deferred_kernel
def _to_bfloat16(values: Array, most: np.floating, words: Array) -> None:
    for i in range(len(values)):
        bits = np.float32(most if values[i] > most else -most if values[i] < -most else values[i]).view(np.uint32)
        words[i] = np.uint32(bits + np.uint32(0x7FFF) + np.uint32(np.uint32(bits >> 16) & np.uint32(1))) >> 16


@deferred_summing_kernel
def _sums(x: Array, y: Array, scale: float) -> tuple[float, float, float, float, float]:
    xx = xy = yy = error = 0.0
    worst = np.int64(0)  # compare the magnitudes as integers, because a maximum of floats would not vectorise
    for i in range(len(x)):
        a, b = np.float64(x[i]) * scale, np.float64(y[i]) * scale
        xx, xy, yy, error = xx + a * a, xy + a * b, yy + b * b, error + (a - b) * (a - b)
        worst = max(worst, np.float64(abs(a - b)).view(np.int64))
    return xx, xy, yy, error, np.int64(worst).view(np.float64)
