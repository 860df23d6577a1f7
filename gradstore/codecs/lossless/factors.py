"""Integer factors, from which `level=max` predicts a whole tensor: their bytes, and their exact product.

    term[i, j] = float32(S[i, j] * (row scale[i] * column scale[j]))
    S[i, j]    = sum over k of U[i, k] * 2**w[k] * V[j, k]

Why S is the same on every machine, in any order of summation, with or without fused multiply-add: take any set of the
components, let t be their least w, and B[i] = sum over them of |U[i, k]| * 2**w[k] * max over j of |V[j, k]|. Every
product and every partial sum in row i is then an integer multiple of 2**t, of magnitude at most B[i]. A float with p
significant bits holds all such multiples below 2**(p + t), so with B[i] below that limit no operation ever rounds.
Factors are refused unless B[i] < 2**53 over all components, so float64 always will do; float32 sums the weaker
components, as many as its limit allows. B is itself a float64 sum of integers from 0 up: exact below 2**53 and, since
rounding is monotonic, at least 2**53 otherwise. Where U and V * 2**w fit int16 and B is below 2**31, as is usual for
16-bit floats, the sums are made in int32 instead.

The scales have three significant bits and lie within 2**-400 to 2**400, so their product is exact, and what remains
is one rounded multiplication and one conversion. A term outside 2**-80 <= |x| < 2**124 counts as zero, so a
conversion that flushes a denormal changes nothing.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from gradstore.codecs import integers
from gradstore.codecs.lossless import factor_bits
from gradstore.codecs.lossless.prediction import Term
from gradstore.codecs.streams import Reader, Writer
from gradstore.errors import CorruptError
from gradstore.runtime import gemm
from gradstore.runtime.jit import helper, kernel
from gradstore.values.dtypes import Array

MAX_RANK = 1024
MAX_WEIGHT = 52
LEAST_LEVEL, MOST_LEVEL = 4 * (1023 - 400), 4 * (1023 + 400)
_LEVEL_SHIFT = 50


def levels_of(scales: Array) -> Array:
    """The nearest *levels*: a float64's exponent and top two mantissa bits. Zero stays zero."""
    levels = np.clip((scales.view(np.int64) + (1 << _LEVEL_SHIFT - 1)) >> _LEVEL_SHIFT, LEAST_LEVEL, MOST_LEVEL)
    return np.where(scales > 0, levels, 0)


def scales_of(levels: Array) -> Array:
    return (levels.astype(np.int64) << _LEVEL_SHIFT).view(np.float64)


@dataclass(frozen=True)
class Side:
    """The rows' factor, or the columns'."""

    levels: Array
    """Of each line's scale; 0 for a line that is all zero."""
    numbers: Array
    """int32: a row for each component, with a number for each line that has a scale."""

    def write(self, body: Writer) -> None:
        is_live = self.levels > 0
        integers.write(body, is_live)
        integers.write(body, self.levels[is_live])
        factor_bits.write(body, self.numbers)

    @staticmethod
    def read(reader: Reader, lines: int, rank: int) -> "Side":
        levels, is_live = np.zeros(lines, np.int64), integers.read(reader, lines, np.dtype(bool))
        if (live := int(np.count_nonzero(is_live))) < rank:
            raise CorruptError("factors have more components than lines")
        levels[is_live] = found = integers.read(reader, live, levels.dtype)
        if found.min() < LEAST_LEVEL or found.max() > MOST_LEVEL:
            raise CorruptError("a scale of factors is out of range")
        return Side(levels, factor_bits.read(reader, rank, live))


class Factors:
    def __init__(self, weights: Array, rows: Side, columns: Side) -> None:
        self.weights, self.rows, self.columns = weights, rows, columns
        self._row_scales, self._column_scales = scales_of(rows.levels), scales_of(columns.levels)
        self._places = np.maximum(np.cumsum(rows.levels > 0) - 1, 0)  # a row without a scale borrows any numbers
        self._powers = (1 << weights).astype(np.float64)
        bounds, self._heads, largest = _bounds(rows.numbers, self._powers, columns.numbers)
        self.is_exact = bool(bounds.max() < 2.0**53)
        self._is_narrow = bounds.max() < 2.0**31 and largest < 2.0**15
        self._panels: dict[tuple[int, int, int], Array] = {}

    def to_bytes(self) -> bytes:
        body = Writer()
        body.varint(len(self.weights), *self.weights.tolist())
        self.rows.write(body)
        self.columns.write(body)
        return body.finish()

    @staticmethod
    def from_bytes(data: memoryview, shape: tuple[int, int]) -> "Factors":
        reader = Reader(data)
        weights = np.array([reader.varint(MAX_WEIGHT) for _ in range(reader.varint(MAX_RANK))], np.int64)
        if not len(weights):
            raise CorruptError("factors have no component")
        factors = Factors(weights, Side.read(reader, shape[0], len(weights)), Side.read(reader, shape[1], len(weights)))
        reader.finish()
        if not factors.is_exact:
            raise CorruptError("the product of factors is too large to be exact")
        return factors

    def term(self, rows: Array, columns: slice) -> Term:
        """At those rows and columns of the tensor's matrix."""
        places, rank = self._places[rows], len(self.weights)
        head = min(-(-int(self._heads[places].max()) // 8) * 8, rank)  # in steps, so that panels are used again
        if self._is_narrow:
            sums = self._product(places, 0, rank, columns, np.int32)
        elif head == rank:
            sums = self._product(places, 0, rank, columns, np.float64)
        else:
            sums = self._product(places, head, rank, columns, np.float32)
            sums = self._product(places, 0, head, columns, np.float64, sums) if head else sums
        return Term(sums, self._row_scales[rows], self._column_scales[columns])

    def _product(
        self, places: Array, first: int, end: int, columns: slice, kind: type, add: Array | None = None
    ) -> Array:
        """Of some of the components."""
        prepared = gemm.paired if kind is np.int32 else partial(np.asarray, dtype=kind)
        if (key := (columns.start, first, end)) not in self._panels:
            is_live = self.columns.levels > 0
            left = np.count_nonzero(is_live[: columns.start])
            numbers = self.columns.numbers[first:end, left : left + np.count_nonzero(is_live[columns])]
            weighted: Array = np.zeros((len(numbers), len(is_live[columns])), kind)
            where = slice(None) if is_live[columns].all() else is_live[columns]
            weighted[:, where] = numbers * self._powers[first:end, None]
            self._panels[key] = gemm.panels(prepared(weighted))
        numbers, is_run = self.rows.numbers[first:end], (np.diff(places) == 1).all()
        own = numbers[:, places[0] : places[-1] + 1] if is_run else numbers.take(places, axis=1)
        return gemm.multiply(prepared(own).T, self._panels[key], add)


@kernel
def _bounds(rows: Array, powers: Array, columns: Array) -> tuple[Array, Array, float]:
    """B of each row; how many of its first components are too much for float32, once the others are summed; and the
    largest magnitude in U and V * 2**w.
    """
    bounds, heads, limit, largest = np.zeros(rows.shape[1]), np.zeros(rows.shape[1], np.int64), np.inf, 0.0
    for k in range(len(powers) - 1, -1, -1):
        reach, limit = powers[k] * _largest(columns[k]), min(limit, powers[k] * 2.0**24)
        largest = max(largest, reach, _largest(rows[k]))
        for i in range(len(bounds)):
            bounds[i] += abs(np.float64(rows[k, i])) * reach
            heads[i] = max(heads[i], k + 1 if bounds[i] >= limit else 0)
    return bounds, heads, largest


@helper
def _largest(numbers: Array) -> float:
    least = most = np.int32(0)
    for i in range(len(numbers)):
        least, most = min(least, numbers[i]), max(most, numbers[i])
    return max(-np.float64(least), np.float64(most))
