"""Row and column scales: how large a tile's floats tend to be at each place.

A float's magnitude bits are nearly its logarithm. Its *level* is the top of them: the exponent and two
mantissa bits, which counts quarter octaves. The level expected at (i, j) is `offset + rows[i] + columns[j]`.
"""

from dataclasses import dataclass

import numpy as np

from gradstore.codecs.streams import Reader, Writer
from gradstore.runtime.jit import kernel, shr
from gradstore.values.dtypes import Array, DType

LEVEL_BITS = 2
_OFFSET_BIAS = 512
_NONE = np.frombuffer(b"", np.uint8)

# The level of one Gaussian value has a variance of 41. Scales that each rest on n values pay for their
# own bits once n times their variance exceeds about four times that.
_WORTHWHILE = 150.0


@dataclass(frozen=True, slots=True)
class Scales:
    """`rows` or `columns` is empty where it would not pay; kernels then take zeros."""

    offset: int
    rows: Array
    columns: Array

    def write(self, body: Writer) -> None:
        body.varint(self.offset + _OFFSET_BIAS << 2 | bool(len(self.rows)) << 1 | bool(len(self.columns)))
        for scales in (self.rows, self.columns):
            if len(scales):
                body.stream(scales)

    @staticmethod
    def read(reader: Reader, shape: tuple[int, ...]) -> "Scales":
        head = reader.varint(8191)
        rows = reader.stream(shape[0]) if head & 2 else _NONE
        return Scales((head >> 2) - _OFFSET_BIAS, rows, reader.stream(shape[1]) if head & 1 else _NONE)

    def arguments(self, shape: tuple[int, ...]) -> tuple[int, Array, Array]:
        """Offset, rows and columns, at full length."""
        rows = self.rows if len(self.rows) else _ZEROS[: shape[0]]
        return self.offset, rows, self.columns if len(self.columns) else _ZEROS[: shape[1]]


_ZEROS = np.frombuffer(bytes(1 << 19), np.uint8)


@dataclass(frozen=True, slots=True)
class Survey:
    """What one pass over a tile found."""

    scales: Scales
    nonzero: int
    mean_level: float
    """Of the non-zero values."""
    used_bits: int
    """The OR of all words."""


def survey(tile: Array, dtype: DType) -> Survey:
    rows, columns = np.empty(tile.shape[0], np.uint8), np.empty(tile.shape[1], np.uint8)
    offset, use_rows, use_columns, nonzero, mean, used = _survey(tile, dtype.mantissa - LEVEL_BITS, rows, columns)
    rows.flags.writeable = columns.flags.writeable = False
    return Survey(Scales(offset, rows if use_rows else _NONE, columns if use_columns else _NONE), nonzero, mean, used)


def dead_bits(used_bits: int, most: int) -> int:
    """How many low bits are zero in every word, as they are in float32 gradients under autocast."""
    used_bits |= 1 << most
    return (used_bits & -used_bits).bit_length() - 1


@kernel
def _survey(tile: Array, shift: int, rows: Array, columns: Array) -> tuple[int, bool, bool, int, float, int]:
    """A row's scale is its mean level, and a column's the mean of what that leaves. Zeros stay out of both."""
    word, i32 = tile.dtype.type, np.int32
    height, width = tile.shape
    magnitude = word((1 << 8 * tile.itemsize - 1) - 1)
    row_means = np.empty(height, np.int32)
    column_sums, column_counts = (
        np.zeros(width if height > 1 else 0, np.int32),
        np.zeros(width if height > 1 else 0, np.int32),
    )
    used, total, nonzero, highest = word(0), 0, 0, 0
    for i in range(height):
        row_sum, count = i32(0), i32(0)
        for j in range(width):
            bits = word(tile[i, j] & magnitude)
            used = word(used | tile[i, j])
            row_sum = i32(row_sum + i32(shr(bits, shift)))
            count = i32(count + i32(bits != 0))
        mean = i32((row_sum + count // 2) // max(count, 1))
        for j in range(len(column_sums)):
            bits = word(tile[i, j] & magnitude)
            column_sums[j] += i32(i32(shr(bits, shift)) - mean) if bits else i32(0)
            column_counts[j] += i32(bits != 0)
        row_means[i] = mean if count else -1
        total, nonzero, highest = total + row_sum, nonzero + count, max(highest, mean)

    level = total / max(nonzero, 1)
    lowest, row_spread, column_spread = highest - 255, 0.0, 0.0
    for i in range(height):
        mean = row_means[i] if row_means[i] >= 0 else int(level)
        rows[i] = max(mean - lowest, 0)
        row_spread += (mean - level) ** 2
    for j in range(len(column_sums)):
        excess = column_sums[j] / max(column_counts[j], 1)
        columns[j] = int(min(max(excess + 128.5, 0.0), 255.0))
        column_spread += excess**2 * column_counts[j]
    use_rows = row_spread * nonzero > _WORTHWHILE * height * height
    use_columns = column_spread > _WORTHWHILE * width
    offset = (lowest if use_rows else int(level + 0.5)) - (128 if use_columns else 0)
    return offset, use_rows, use_columns, nonzero, level, used
