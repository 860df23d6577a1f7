"""Predict a tile from its bases P1 and P2, as `P1 + (a * P1 + b * (P1 - P2))` in float32.

With factors (`level=max`), their term is added inside the outer parentheses. Without a base, it is the prediction.

The result is the same on every machine. Each step is one correctly rounded IEEE operation, and none can meet a
denormal, an infinity or a NaN: values outside 2**-80 <= |x| < 2**124 count as zero, and the weights are
multiples of 2**-22 of at most 4, so every intermediate is a multiple of 2**-125 below 2**128.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradstore.codecs.streams import Reader, Writer
from gradstore.runtime.jit import Constant, constant, helper, kernel, shl, shr
from gradstore.values.dtypes import Array, DType

_UNIT = 1 << 22
_MAX_WEIGHT = 4 * _UNIT
_BFLOAT16 = 7
_FLOAT16 = 10  # the mantissa bits of float16, the one type here whose exponent differs from float32's

u32, f32 = np.uint32, np.float32


@dataclass(frozen=True, slots=True)
class BaseWeights:
    """The weights `a` and `b` of the prediction, in units of 2**-22."""

    a: int
    b: int

    @property
    def base_count(self) -> int:
        return 2 if self.b else 1

    def write(self, body: Writer) -> None:
        body.varint(self.a + _MAX_WEIGHT, self.b + _MAX_WEIGHT)

    @staticmethod
    def read(reader: Reader) -> "BaseWeights":
        return BaseWeights(*(reader.varint(2 * _MAX_WEIGHT) - _MAX_WEIGHT for _ in range(2)))

    def predict(self, bases: Sequence[Array], mantissa: int, term: "FactorTerm | None" = None) -> Array:
        """The predicted words, rounded to the tile's own type."""
        first, second, out = bases[0], bases[:2][-1], np.empty(bases[0].shape, bases[0].dtype)
        a, b = f32(self.a / _UNIT), f32(self.b / _UNIT)
        if term:
            _predict_with_term(first, second, a, b, *term, constant(mantissa), out)
        else:
            _predict(first.reshape(-1), second.reshape(-1), a, b, constant(mantissa), out.reshape(-1))
        return out


class FactorTerm(NamedTuple):
    """The factors' share of a tile's prediction: `sums[i, j] * rows[i] * columns[j]`. `sums` may have extra columns."""

    sums: Array
    rows: Array
    columns: Array

    def select_columns(self, columns: Array) -> "FactorTerm":
        return FactorTerm(self.sums.take(columns, axis=1), self.rows, self.columns[columns])

    def predict(self, dtype: DType) -> Array:
        out = np.empty((len(self.rows), len(self.columns)), dtype.word)
        _predict_from_term(*self, constant(dtype.mantissa), out)
        return out


def fit(words: Array, first: Array, second: Array, mantissa: int) -> tuple[BaseWeights, float]:
    """Fit the weights to samples of a tile and its bases. Also returns the estimated bits saved per word."""
    a, b, gain = _fit(words.astype(u32), first.astype(u32), second.astype(u32), mantissa)
    return BaseWeights(round(a * _UNIT), round(b * _UNIT)), gain


def residuals(tile: Array, predicted: Array, mantissa: int) -> Array:
    """`tile - predicted` as words of the tile's type. It is approximate, which is enough for fitting factors."""
    out = np.empty(tile.shape, tile.dtype)
    _residuals(tile.reshape(-1), predicted.reshape(-1), constant(mantissa), out.reshape(-1))
    return out


def error_sizes(tile: Array, predicted: Array, mantissa: int) -> Array:
    """`tile - predicted`, as bfloat16 words. Unlike float16, those show the size of a small error."""
    out = np.empty(tile.shape, np.uint16)
    _error_sizes(tile.reshape(-1), predicted.reshape(-1), constant(mantissa), out.reshape(-1))
    return out


@helper
def widen(word: np.uint32, mantissa: int) -> np.float32:
    """The float32 value of a float32, bfloat16 or float16 word; 0 outside 2**-80 <= |x| < 2**124."""
    top = 31 if mantissa == 23 else 15
    magnitude = u32(word & u32((1 << top) - 1))
    bits = shl(magnitude, 23 - mantissa)
    if mantissa == _FLOAT16:
        small = f32(f32(np.int32(magnitude)) * f32(2.0**-24)).view(u32)
        bits = small if magnitude < u32(0x400) else u32(bits + u32(112 << 23))
        bits = bits if magnitude < u32(0x7C00) else u32(0)
    usable = u32(bits - u32(47 << 23)) < u32(251 - 47 << 23)
    return u32(bits | shl(shr(word, top), 31) if usable else u32(0)).view(f32)


@helper
def narrow(value: np.float32, mantissa: int) -> np.uint32:
    """Round to the word of the tile's type, ties away from zero. For float16, truncate denormals and saturate."""
    bits = f32(value).view(u32)
    magnitude = u32(bits & u32(0x7FFFFFFF))
    word = shr(u32(magnitude + u32(1 << 23 - mantissa >> 1)), 23 - mantissa)
    if mantissa == _FLOAT16:
        small = u32(np.int32(u32(min(magnitude, u32(113 << 23))).view(f32) * f32(2.0**24)))
        word = small if magnitude < u32(113 << 23) else min(u32(word - u32(112 << 10)), u32(0x7BFF))
    return u32(word | shl(shr(bits, 31), 31 if mantissa == 23 else 15))


@kernel
def _predict(first: Array, second: Array, a: np.float32, b: np.float32, mantissa: Constant, out: Array) -> None:
    for i in range(len(out)):
        p1, p2 = widen(u32(first[i]), len(mantissa)), widen(u32(second[i]), len(mantissa))
        out[i] = narrow(p1 + (a * p1 + b * (p1 - p2)), len(mantissa))


@helper
def _term(total: np.floating, scale: np.float64) -> np.float32:
    return widen(f32(np.float64(total) * scale).view(u32), 23)


@kernel
def _predict_from_term(sums: Array, rows: Array, columns: Array, mantissa: Constant, out: Array) -> None:
    for i in range(out.shape[0]):
        row = rows[i]
        for j in range(out.shape[1]):
            out[i, j] = narrow(_term(sums[i, j], row * columns[j]), len(mantissa))


@kernel
def _predict_with_term(
    first: Array, second: Array, a: np.float32, b: np.float32, sums: Array, rows: Array, columns: Array,
    mantissa: Constant, out: Array,
) -> None:  # fmt: skip
    for i in range(out.shape[0]):
        row = rows[i]
        for j in range(out.shape[1]):
            p1, p2 = widen(u32(first[i, j]), len(mantissa)), widen(u32(second[i, j]), len(mantissa))
            out[i, j] = narrow(p1 + ((a * p1 + b * (p1 - p2)) + _term(sums[i, j], row * columns[j])), len(mantissa))


@kernel
def _residuals(words: Array, predicted: Array, mantissa: Constant, out: Array) -> None:
    for i in range(len(out)):
        out[i] = narrow(widen(u32(words[i]), len(mantissa)) - widen(u32(predicted[i]), len(mantissa)), len(mantissa))


@kernel
def _error_sizes(words: Array, predicted: Array, mantissa: Constant, out: Array) -> None:
    for i in range(len(out)):
        error = f32(widen(u32(words[i]), len(mantissa)) - widen(u32(predicted[i]), len(mantissa)))
        out[i] = narrow(error, _BFLOAT16) if len(mantissa) == _BFLOAT16 else shr(error.view(u32), 16)


@kernel
def _fit(words: Array, first: Array, second: Array, mantissa: int) -> tuple[float, float, float]:
    """Iteratively reweighted least squares, which minimises the encoded bits rather than the largest errors."""
    a = b = gain = 0.0
    spacing = 2.0**-mantissa
    for round_ in range(5):
        pp = pd = dd = py = dy = gain = 0.0
        for i in range(len(words)):
            x, p = np.float64(widen(words[i], mantissa)), np.float64(widen(first[i], mantissa))
            if x == 0:
                continue
            y, d = x - p, p - np.float64(widen(second[i], mantissa))
            error = abs(y - a * p - b * d)
            weight = 1 / (error + 0.5 * (abs(y) + abs(d)) + spacing * abs(x)) ** 2
            pp, pd, dd = pp + weight * p * p, pd + weight * p * d, dd + weight * d * d
            py, dy = py + weight * p * y, dy + weight * d * y
            if round_ == 4:
                gain += np.log2(abs(x) / (error + spacing * abs(x)))
        if round_ < 4:
            determinant = pp * dd - pd * pd
            if determinant > 1e-9 * pp * dd:
                a, b = (py * dd - dy * pd) / determinant, (dy * pp - py * pd) / determinant
            elif pp > 0:
                a, b = py / pp, 0.0
            a, b = min(max(a, -4.0), 4.0), min(max(b, -4.0), 4.0)
    return a, b, gain / len(words)
