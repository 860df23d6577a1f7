"""Code the numbers of one factor, whose components differ in size by many powers of two.

Each number is folded (0, -1, 1, -2, ... as 0, 1, 2, 3, ...) and loses its component's *shift* of low bits, which are
noise and only packed. What is left is entropy-coded, in bands of components of like size.
"""

import numpy as np

from gradstore.codecs import integers
from gradstore.codecs.lossless import bitpack
from gradstore.codecs.streams import Reader, Writer
from gradstore.errors import CorruptError
from gradstore.runtime.jit import kernel, shl, shr
from gradstore.values.dtypes import Array

MAX_NUMBER = (1 << 30) - 1
MAX_SHIFT = 30
CODED_MEAN = 6  # a shift leaves a mean of this to twice this
BAND_SPREAD = 400  # a band ends once its numbers, times the square of its spread in octaves, would pay for a table
_U32 = np.dtype("<u4")

u32 = np.uint32


def write(body: Writer, numbers: Array) -> None:
    """`numbers` are contiguous int32, a row for each component."""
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


def read(reader: Reader, rank: int, lines: int) -> Array:
    shifts = reader.stream(rank)
    if shifts.max() > MAX_SHIFT:
        raise CorruptError("a factor's numbers are too wide")
    lows = reader.array(bitpack.packed_length(lines, int(shifts.sum()), 32), _U32)
    folded, start = np.empty((rank, lines), u32), 0
    while start < rank:
        if not (count := reader.varint(rank - start)):
            raise CorruptError("a factor has an empty band")
        folded[start : start + count] = integers.read(reader, count * lines, _U32).reshape(count, lines)
        start += count
    _join(shifts, lows, folded)
    return folded.view(np.int32)


@kernel
def _split(numbers: Array, shifts: Array, means: Array, highs: Array, lows: Array) -> int:
    """Returns how many words of `lows` it filled."""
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
            folded = u32(shl(row[i], shift) | low[i])
            row[i] = shr(folded, 1) ^ u32(-np.int32(folded & u32(1)))
        at += -(-lines // 32) * shift
