"""The integer low-rank factors U and V that `level=max` stores for a tensor: their byte format and exact product.

    term[i, j] = float32(S[i, j] * (row scale[i] * column scale[j]))
    S[i, j]    = sum over the components k of U[i, k] * 2**w[k] * V[j, k]

S is the same on every machine, in any order of summation, with or without fused multiply-add. Proof: take any set of
components, let t be their smallest w, and let B[i] be their sum of |U[i, k]| * 2**w[k] * max over j of |V[j, k]|. Every
product and every partial sum in row i is then an integer multiple of 2**t, of magnitude at most B[i]. A float with p
significant bits holds all such multiples below 2**(p + t), so if B[i] is below that limit nothing is ever rounded.

Factors are rejected unless B[i] < 2**53 over all components, so float64 always suffices. For speed, float32 sums as
many of the weakest components as its limit allows. If U and V * 2**w fit in int16 and B is below 2**31, as is usual for
16-bit floats, int32 is used instead. B itself is a float64 sum of non-negative integers: it is exact below 2**53 and,
because rounding is monotonic, at least 2**53 otherwise.

The scales have three significant bits and lie between 2**-400 and 2**400, so their product is exact. That leaves one
rounded multiplication and one conversion. A term outside 2**-80 <= |x| < 2**124 counts as zero, so it does not matter
whether the conversion flushes denormals. Below, a *line* is a row or a column, and is *live* unless it is all zero.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from gradstore.codecs import integers
from gradstore.codecs.lossless import bitpack
from gradstore.codecs.lossless.predictor import FactorTerm
from gradstore.codecs.streams import Reader, Writer
from gradstore.errors import CorruptError
from gradstore.runtime import gemm
from gradstore.runtime.jit import helper, kernel, shl, shr
from gradstore.values.dtypes import Array

MAX_RANK = 1024
MAX_WEIGHT = 52
LEAST_LEVEL, MOST_LEVEL = 4 * (1023 - 400), 4 * (1023 + 400)
MAX_NUMBER = (1 << 30) - 1
MAX_SHIFT = 30
CODED_MEAN = 6  # a component's shift leaves its numbers with a mean between this and twice this
BAND_SPREAD = 400  # a band ends once its size times its squared spread in octaves would pay for a new Huffman table
_LEVEL_SHIFT = 50

u32 = np.uint32


def levels_of(scales: Array) -> Array:
    """Round scales to *levels*, which are a float64's exponent and top two mantissa bits. Zero stays zero."""
    levels = np.clip((scales.view(np.int64) + (1 << _LEVEL_SHIFT - 1)) >> _LEVEL_SHIFT, LEAST_LEVEL, MOST_LEVEL)
    return np.where(scales > 0, levels, 0)


def scales_of(levels: Array) -> Array:
    return (levels.astype(np.int64) << _LEVEL_SHIFT).view(np.float64)


@dataclass(frozen=True)
class Factor:
    """One of the two factors: U, for the tensor's rows, or V, for its columns."""

    levels: Array  # of each line's scale; 0 for a line that is all zero
    numbers: Array  # int32, of shape (components, live lines)

    def write(self, body: Writer) -> None:
        is_live = self.levels > 0
        integers.write(body, is_live)
        integers.write(body, self.levels[is_live])
        _write_numbers(body, self.numbers)

    @staticmethod
    def read(reader: Reader, lines: int, rank: int) -> "Factor":
        levels, is_live = np.zeros(lines, np.int64), integers.read(reader, lines, np.dtype(bool))
        if (live := int(np.count_nonzero(is_live))) < rank:
            raise CorruptError("factors have more components than lines")
        levels[is_live] = found = integers.read(reader, live, levels.dtype)
        if found.min() < LEAST_LEVEL or found.max() > MOST_LEVEL:
            raise CorruptError("a factor's scale is out of range")
        return Factor(levels, _read_numbers(reader, rank, live))


class Factors:
    """U (`rows`), V (`columns`) and the exponents w (`weights`), as defined at the top of this module."""

    def __init__(self, weights: Array, rows: Factor, columns: Factor) -> None:
        self.weights, self.rows, self.columns = weights, rows, columns
        self._row_scales, self._column_scales = scales_of(rows.levels), scales_of(columns.levels)
        # Each row's index in `rows.numbers`. A zero row may use any index, because its scale is 0.
        self._live_index = np.maximum(np.cumsum(rows.levels > 0) - 1, 0)
        self._powers = (1 << weights).astype(np.float64)
        bounds, self._heads, largest = _bounds(rows.numbers, self._powers, columns.numbers)
        self.is_exact = bool(bounds.max() < 2.0**53)
        self._fits_int32 = bounds.max() < 2.0**31 and largest < 2.0**15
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
        factors = Factors(weights, *(Factor.read(reader, lines, len(weights)) for lines in shape))
        reader.finish()
        if not factors.is_exact:
            raise CorruptError("the product of factors is too large to be exact")
        return factors

    def term(self, rows: Array, columns: slice) -> FactorTerm:
        """The factors' prediction for the given rows and columns of the tensor's matrix."""
        indices, rank = self._live_index[rows], len(self.weights)
        head = min(-(-int(self._heads[indices].max()) // 8) * 8, rank)  # a multiple of 8, to reuse the panels
        if self._fits_int32:
            sums = self._product(indices, 0, rank, columns, np.int32)
        elif head == rank:
            sums = self._product(indices, 0, rank, columns, np.float64)
        else:
            sums = self._product(indices, head, rank, columns, np.float32)
            sums = self._product(indices, 0, head, columns, np.float64, sums) if head else sums
        return FactorTerm(sums, self._row_scales[rows], self._column_scales[columns])

    def _product(
        self, indices: Array, first: int, end: int, columns: slice, kind: type, add: Array | None = None
    ) -> Array:
        """S over the components from `first` to `end`, computed in the type `kind`, plus `add`."""
        prepared = gemm.paired if kind is np.int32 else partial(np.asarray, dtype=kind)
        if (key := (columns.start, first, end)) not in self._panels:
            is_live = self.columns.levels > 0
            left = np.count_nonzero(is_live[: columns.start])
            numbers = self.columns.numbers[first:end, left : left + np.count_nonzero(is_live[columns])]
            weighted: Array = np.zeros((len(numbers), len(is_live[columns])), kind)
            where = slice(None) if is_live[columns].all() else is_live[columns]
            weighted[:, where] = numbers * self._powers[first:end, None]
            self._panels[key] = gemm.panels(prepared(weighted))
        numbers, is_contiguous = self.rows.numbers[first:end], (np.diff(indices) == 1).all()
        own = numbers[:, indices[0] : indices[-1] + 1] if is_contiguous else numbers.take(indices, axis=1)
        return gemm.multiply(prepared(own).T, self._panels[key], add)


@kernel
def _bounds(rows: Array, powers: Array, columns: Array) -> tuple[Array, Array, float]:
    """Return B for each row; for each row, how many leading components must be summed in float64 so that the others
    fit float32; and the largest magnitude in U and V * 2**w.
    """
    bounds, heads, limit, largest = np.zeros(rows.shape[1]), np.zeros(rows.shape[1], np.int64), np.inf, 0.0
    for k in range(len(powers) - 1, -1, -1):
        peak, limit = powers[k] * _largest(columns[k]), min(limit, powers[k] * 2.0**24)
        largest = max(largest, peak, _largest(rows[k]))
        for i in range(len(bounds)):
            bounds[i] += abs(np.float64(rows[k, i])) * peak
            heads[i] = max(heads[i], k + 1 if bounds[i] >= limit else 0)
    return bounds, heads, largest


@helper
def _largest(numbers: Array) -> float:
    least = most = np.int32(0)
    for i in range(len(numbers)):
        least, most = min(least, numbers[i]), max(most, numbers[i])
    return max(-np.float64(least), np.float64(most))


def _write_numbers(body: Writer, numbers: Array) -> None:
    """Encode a factor's contiguous int32 numbers, whose components (rows) differ in size by many powers of two.

    Each number is zigzag-coded (0, -1, 1, -2, ... become 0, 1, 2, 3, ...). Its low bits, as many as its component's
    *shift*, are noise and are only bit-packed. The high bits are entropy-coded in *bands* of similar components.
    """
    rank, lines = numbers.shape
    highs, shifts, means = np.empty(numbers.shape, u32), np.empty(rank, np.uint8), np.empty(rank)
    lows = np.zeros(rank * bitpack.packed_length(lines, MAX_SHIFT, 32), u32)
    length = _split(numbers, shifts, means, highs, lows)
    body.stream(shifts)
    body.array(lows[:length])
    start, octaves = 0, np.log2(means + 0.25)
    for end in range(1, rank + 1):
        if end == rank or (end - start) * lines * (octaves[end] - octaves[start]) ** 2 > BAND_SPREAD * 8:
            body.varint(end - start)
            integers.write(body, highs[start:end].reshape(-1))
            start = end


def _read_numbers(reader: Reader, rank: int, lines: int) -> Array:
    shifts = reader.stream(rank)
    if shifts.max() > MAX_SHIFT:
        raise CorruptError("a factor's numbers are too wide")
    lows = reader.array(bitpack.packed_length(lines, int(shifts.sum()), 32), np.dtype("<u4"))
    zigzag, start = np.empty((rank, lines), u32), 0
    while start < rank:
        if not (count := reader.varint(rank - start)):
            raise CorruptError("a factor has an empty band")
        zigzag[start : start + count] = integers.read(reader, count * lines, np.dtype("<u4")).reshape(count, lines)
        start += count
    _join(shifts, lows, zigzag)
    return zigzag.view(np.int32)


@kernel
def _split(numbers: Array, shifts: Array, means: Array, highs: Array, lows: Array) -> int:
    """Choose the shifts, and split the numbers into high and packed low bits. Returns the words used in `lows`."""
    lines, at = numbers.shape[1], 0
    low = np.empty(lines, u32)
    for k in range(len(numbers)):
        total, high = np.uint64(0), highs[k]
        for i in range(lines):
            high[i] = shl(u32(numbers[k, i]), 1) ^ u32(-np.int32(numbers[k, i] < 0))
            total += high[i]
        shift = 0
        while total / lines >= 2 * CODED_MEAN << shift:
            shift += 1
        for i in range(lines):
            low[i], high[i] = high[i] & u32(shl(u32(1), shift) - u32(1)), shr(high[i], shift)
        bitpack.pack(low, shift, lows[at:])
        shifts[k], means[k], at = shift, total / lines / (1 << shift), at + -(-lines // 32) * shift
    return at


@kernel
def _join(shifts: Array, lows: Array, numbers: Array) -> None:
    lines, at = numbers.shape[1], 0
    low = np.empty(lines, u32)
    for k in range(len(numbers)):
        shift, row = int(np.int64(shifts[k])), numbers[k]
        bitpack.unpack(lows[at:], shift, low)
        for i in range(lines):
            zigzag = u32(shl(row[i], shift) | low[i])
            row[i] = shr(zigzag, 1) ^ u32(-np.int32(zigzag & u32(1)))
        at += -(-lines // 32) * shift
