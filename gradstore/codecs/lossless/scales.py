"""Row and column scales: how large a tile's floats tend to be at each place.

A float's magnitude bits are nearly its logarithm. Its *level* is the top of them: the exponent and two
mantissa bits, which counts quarter octaves. A scale is a byte that shifts the level of a row or column.
"""

from typing import NamedTuple

import numpy as np

from gradstore.codecs.streams import Reader, Writer
from gradstore.codecs.tiles import read_only
from gradstore.runtime.jit import kernel, shr
from gradstore.values.dtypes import Array, DType

LEVEL_BITS = 2
_MIDDLE = 128
_MAX_LEVEL = 1023

# The level of one Gaussian value has a variance of 41. Scales that each rest on n values pay for their
# own bits once n times their variance exceeds about four times that.
_WORTHWHILE = 150.0


class Scales(NamedTuple):
    """The level expected at (i, j) is `level + (rows[i] - 128) + (columns[j] - 128)`."""

    level: int
    rows: Array
    columns: Array


_FLAT = np.frombuffer(bytes([_MIDDLE]) * (1 << 19), np.uint8)


def _scales(level: int, stored: Array, has_rows: int, has_columns: int, shape: tuple[int, ...]) -> Scales:
    rows = stored[: shape[0]] if has_rows else _FLAT[: shape[0]]
    return Scales(level, rows, stored[-shape[1] :] if has_columns else _FLAT[: shape[1]])


def read_scales(reader: Reader, shape: tuple[int, ...]) -> Scales:
    head = reader.varint(_MAX_LEVEL << 2 | 3)
    has_rows, has_columns = head >> 1 & 1, head & 1
    return _scales(head >> 2, reader.stream(has_rows * shape[0] + has_columns * shape[1]), has_rows, has_columns, shape)


class Survey:
    """What one pass over a tile finds: its scales, its count of non-zero values, and the OR of its words."""

    def __init__(self, tile: Array, dtype: DType) -> None:
        height, both = len(tile), np.empty(sum(tile.shape), np.uint8)
        found = _survey(tile, dtype.mantissa - LEVEL_BITS, both[:height], both[height:])
        level, has_rows, has_columns, self.nonzero, self.used_bits = found
        self._head = level << 2 | has_rows << 1 | has_columns
        self._stored = read_only(both[0 if has_rows else height : None if has_columns else height])
        self.scales = _scales(level, self._stored, has_rows, has_columns, tile.shape)

    def write_scales(self, body: Writer) -> None:
        body.varint(self._head)
        body.stream(self._stored)


def dead_bits(used_bits: int, most: int) -> int:
    """How many low bits are zero in every word, as they are in float32 gradients under autocast."""
    used_bits |= 1 << most
    return (used_bits & -used_bits).bit_length() - 1


@kernel
def _survey(tile: Array, shift: int, rows: Array, columns: Array) -> tuple[int, bool, bool, int, int]:
    """A row's scale is its mean level, and a column's the mean of what that leaves. Zeros stay out of both."""
    word, i32 = tile.dtype.type, np.int32
    height, width = tile.shape
    magnitude = word((1 << 8 * tile.itemsize - 1) - 1)
    row_means = np.empty(height, np.int32)
    column_sums, column_counts = (
        np.zeros(width if height > 1 else 0, np.int32),
        np.zeros(width if height > 1 else 0, np.int32),
    )
    used, total, nonzero = word(0), 0, 0
    for i in range(height):
        row_sum, count = i32(0), i32(0)
        for j in range(width):
            bits = word(tile[i, j] & magnitude)
            used = word(used | tile[i, j])
            row_sum = i32(row_sum + i32(shr(bits, shift)))
            count = i32(count + i32(bits != 0))
        mean = i32((row_sum + count // 2) // max(count, i32(1)))
        for j in range(len(column_sums)):
            bits = word(tile[i, j] & magnitude)
            column_sums[j] += i32(i32(shr(bits, shift)) - mean) if bits else i32(0)
            column_counts[j] += i32(bits != 0)
        row_means[i] = mean if count else -1
        total, nonzero = total + int(row_sum), nonzero + int(count)

    level = (total + nonzero // 2) // max(nonzero, 1)
    row_spread = column_spread = 0.0
    for i in range(height):
        shift_by = row_means[i] - level if row_means[i] >= 0 else 0
        rows[i] = min(max(shift_by + _MIDDLE, 0), 255)
        row_spread += shift_by * shift_by
    for j in range(len(column_sums)):
        excess = np.float32(column_sums[j]) / np.float32(max(column_counts[j], i32(1)))
        columns[j] = min(max(i32(excess + np.float32(_MIDDLE + 0.5)), i32(0)), i32(255))
        column_spread += float(excess * np.float32(column_sums[j]))
    return (
        level,
        row_spread * nonzero > _WORTHWHILE * height * height,
        column_spread > _WORTHWHILE * width,
        nonzero,
        used,
    )
