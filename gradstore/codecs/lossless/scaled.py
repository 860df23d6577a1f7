"""The scaled mode, for floats without a base, and the row and column scales that the predicted mode uses too.

A float's magnitude bits are nearly its logarithm. Its *level* is the top of those bits, the exponent and two mantissa
bits, so it counts quarter octaves. A *scale* is a byte that shifts the expected level of a whole row or column.
*Dead bits* are the low bits that are zero in every word of the tile.

    word    = sign | level | low bits | dead bits
    symbol  = level - expected level + 160, if that lies in 2..254; 0 for +0.0, 1 for -0.0, else 255 (an escape)
    rest    = sign | low bits

Symbols are entropy-coded. Rests are noise, so they are only bit-packed. If zeros are common, their rests are left out
(the tile is *squeezed*). If no value is negative, the rests have no sign bit.
"""

from typing import NamedTuple

import numpy as np

from gradstore.codecs.lossless import bitpack
from gradstore.codecs.streams import Reader, Writer
from gradstore.codecs.tiles import read_only
from gradstore.errors import CorruptError
from gradstore.runtime.jit import kernel, shl, shr
from gradstore.values.dtypes import Array, DType

CENTRE = 160
ESCAPE = 255
LEVEL_BITS = 2
_NEUTRAL = 128  # the scale that shifts nothing
_NEUTRAL_SCALES = np.frombuffer(bytes([_NEUTRAL]) * (1 << 19), np.uint8)
_MAX_LEVEL = 1023
# The level of a Gaussian value has a variance of 41. Scales that each cover n values save more bits than they take
# once n times the variance of the scales exceeds about four times that.
_MIN_SCALE_SPREAD = 150.0
_ESCAPE_BLOCK = 256

u64 = np.uint64


def encode(body: Writer, tile: Array, dtype: DType) -> int:
    """Encode the tile, and return the number of escapes."""
    found, word_bits, shift = TileStatistics(tile, dtype), 8 * tile.itemsize, dtype.mantissa - LEVEL_BITS
    dead, signed = dead_bits(found.used_bits, shift), found.used_bits >> word_bits - 1
    squeezed = (tile.size - found.nonzero) * 128 > tile.size
    symbols, rest = np.empty(tile.shape, np.uint8), np.empty(tile.size, tile.dtype)
    escapes = _split(tile, shift, dead, *found.scales, symbols, rest.reshape(tile.shape))
    if squeezed:
        rest = rest[: _squeeze(symbols.reshape(-1), rest)]
    width = shift - dead + signed
    packed = np.empty(bitpack.packed_length(len(rest), width, word_bits), tile.dtype)
    bitpack.pack(rest, width, packed)

    body.varint(dead << 2 | signed << 1 | squeezed, escapes)
    found.write_scales(body)
    body.stream(symbols)
    body.array(packed)
    if escapes:
        body.array(tile[symbols == ESCAPE])
    return escapes


def decode(reader: Reader, dtype: DType, out: Array) -> None:
    shift, word_bits = dtype.mantissa - LEVEL_BITS, 8 * out.itemsize
    flags, escapes = reader.varint(shift << 2 | 3), reader.varint(out.size)
    dead, signed, squeezed = flags >> 2, flags >> 1 & 1, flags & 1
    scales, symbols = read_scales(reader, out.shape), reader.stream(out.size)
    count, width = int(np.count_nonzero(symbols > 1)) if squeezed else out.size, shift - dead + signed
    packed = reader.array(bitpack.packed_length(count, width, word_bits), out.dtype)
    if squeezed or not width:  # give every word a rest, as if packed at the full width
        rests = np.empty(bitpack.packed_length(out.size, word_bits, word_bits), out.dtype)
        _unsqueeze(symbols, packed, count, width, rests)
        packed, width = read_only(rests), word_bits
    _join(symbols, packed, width, shift, dead, *scales, out)
    if escapes:
        place_escapes(symbols, reader.array(escapes, out.dtype), out)


def place_escapes(symbols: Array, words: Array, out: Array) -> None:
    if _place_escapes(symbols, words, out.reshape(-1)) != len(words):
        raise CorruptError("a chunk has the wrong number of escapes")


class Scales(NamedTuple):
    """The expected level at (i, j) is `level + (rows[i] - 128) + (columns[j] - 128)`."""

    level: int
    rows: Array
    columns: Array


def _scales(level: int, stored: Array, has_rows: int, has_columns: int, shape: tuple[int, ...]) -> Scales:
    rows = stored[: shape[0]] if has_rows else _NEUTRAL_SCALES[: shape[0]]
    return Scales(level, rows, stored[-shape[1] :] if has_columns else _NEUTRAL_SCALES[: shape[1]])


def read_scales(reader: Reader, shape: tuple[int, ...]) -> Scales:
    head = reader.varint(_MAX_LEVEL << 2 | 3)
    has_rows, has_columns = head >> 1 & 1, head & 1
    return _scales(head >> 2, reader.stream(has_rows * shape[0] + has_columns * shape[1]), has_rows, has_columns, shape)


class TileStatistics:
    """A tile's scales, its count of non-zero values, and the bitwise OR of its words, all found in one pass."""

    def __init__(self, tile: Array, dtype: DType, bias: int = 0) -> None:
        """`bias` is subtracted from every expected level, which may make it negative."""
        height, both = len(tile), np.empty(sum(tile.shape), np.uint8)
        found = _measure(tile, dtype.mantissa - LEVEL_BITS, both[:height], both[height:])
        level, has_rows, has_columns, self.nonzero, self.used_bits = found
        if (level := level - bias if self.nonzero else 0) < 0:  # a stored level is never negative, so the rows take it
            both[:height] = np.maximum((both[:height].astype(int) if has_rows else _NEUTRAL) + level, 0)
            level, has_rows = 0, True
        self._head = level << 2 | has_rows << 1 | has_columns
        self._stored = read_only(both[0 if has_rows else height : None if has_columns else height])
        self.scales = _scales(level, self._stored, has_rows, has_columns, tile.shape)

    def write_scales(self, body: Writer) -> None:
        body.varint(self._head)
        body.stream(self._stored)


def dead_bits(used_bits: int, most: int) -> int:
    """Count the dead bits, up to `most`, given the OR of all words. Float32 gradients under autocast have many."""
    used_bits |= 1 << most
    return (used_bits & -used_bits).bit_length() - 1


@kernel
def _measure(tile: Array, shift: int, rows: Array, columns: Array) -> tuple[int, bool, bool, int, int]:
    """A row's scale is its mean level, and a column's is its mean deviation from the rows'. Zeros are ignored."""
    word, i32 = tile.dtype.type, np.int32
    height, width = tile.shape
    magnitude = word((1 << 8 * tile.itemsize - 1) - 1)
    row_means = np.empty(height, np.int32)
    columns_used = width if height > 1 else 0
    column_sums, column_counts = np.zeros(columns_used, np.int32), np.zeros(columns_used, np.int32)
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
        rows[i] = min(max(shift_by + _NEUTRAL, 0), 255)
        row_spread += shift_by * shift_by
    for j in range(len(column_sums)):
        excess = np.float32(column_sums[j]) / np.float32(max(column_counts[j], i32(1)))
        columns[j] = min(max(i32(excess + np.float32(_NEUTRAL + 0.5)), i32(0)), i32(255))
        column_spread += float(excess * np.float32(column_sums[j]))
    has_rows = row_spread * nonzero > _MIN_SCALE_SPREAD * height * height
    return level, has_rows, column_spread > _MIN_SCALE_SPREAD * width, nonzero, used


@kernel
def _split(
    tile: Array, shift: int, dead: int, level: int, rows: Array, columns: Array, symbols: Array, rest: Array
) -> int:
    """Split each word into its symbol and its rest. Returns the number of escapes."""
    word, top = tile.dtype.type, 8 * tile.itemsize - 1
    magnitude, low = word((1 << top) - 1), word((1 << shift) - 1)
    escapes = np.int32(0)
    for i in range(tile.shape[0]):
        expected = word(level + rows[i] - 256 - CENTRE)
        for j in range(tile.shape[1]):
            sign, bits = shr(tile[i, j], top), word(tile[i, j] & magnitude)
            symbol = word(shr(bits, shift) - expected - columns[j])  # wraps, so one comparison checks both ends
            symbol = symbol if word(symbol - word(2)) < word(ESCAPE - 2) else word(ESCAPE)
            symbols[i, j] = symbol if bits else sign
            rest[i, j] = shr(word(shl(sign, shift) | bits & low), dead)
    for symbol in symbols.reshape(-1):
        escapes = np.int32(escapes + np.int32(symbol == ESCAPE))
    return int(escapes)


@kernel
def _join(
    symbols: Array, packed: Array, width: int, shift: int, dead: int, level: int, rows: Array, columns: Array,
    out: Array,
) -> None:  # fmt: skip
    """Unpack the rests (see `bitpack`), and combine each with its symbol into a word. The caller fills in escapes.

    Both happen in one loop, because `out` is rarely in the CPU cache and the arithmetic then hides the wait for it.
    """
    word, top, flat = out.dtype.type, 8 * out.itemsize - 1, out.reshape(-1)
    lanes, mask, low = u64(len(packed) // width), word((1 << width) - 1), word((1 << shift) - 1)
    strip = lane = at = u64(0)
    for i in range(out.shape[0]):
        expected, j = word(level + rows[i] - 256 - CENTRE), u64(0)
        while j < u64(out.shape[1]):
            length = min(u64(out.shape[1]) - j, lanes - lane)
            k, bit = strip * u64(width) // u64(top + 1), strip * u64(width) & u64(top)
            first, second = k * lanes + lane, min(k + u64(1), u64(width - 1)) * lanes + lane
            for x in range(length):
                rest = word(shr(packed[first + x], bit) | shl(shl(packed[second + x], 1), u64(top) - bit))
                symbol, rest = word(symbols[at + x]), shl(word(rest & mask), dead)
                own = word(symbol + expected + columns[j + x])
                whole = word(shl(shr(rest, shift), top) | shl(own, shift) | rest & low)
                flat[at + x] = whole if symbol > word(1) else shl(symbol, top)
            j, at, lane = j + length, at + length, lane + length
            if lane == lanes:
                strip, lane = strip + u64(1), u64(0)


@kernel
def _squeeze(symbols: Array, rest: Array) -> int:
    """Move the rests of the non-zero values to the front, and count them."""
    count = u64(0)
    for i in range(len(rest)):
        rest[count] = rest[i]
        count += u64(symbols[i] > 1)
    return int(np.int64(count))


@kernel
def _unsqueeze(symbols: Array, packed: Array, count: int, width: int, rest: Array) -> None:
    """Unpack, and undo `_squeeze` working backwards. A zero receives another value's rest, which `_join` ignores."""
    bitpack.unpack(packed, width, rest[:count])
    at = u64(count)
    for back in range(1, len(symbols) + 1 if count < len(symbols) else 0):
        i = u64(len(symbols) - back)
        at -= u64(symbols[i] > 1)
        rest[i] = rest[at]


@kernel
def _place_escapes(symbols: Array, words: Array, out: Array) -> int:
    """Returns the number of escapes in `symbols`. They are rare, so a vectorised test skips most blocks."""
    count = 0
    for start in range(0, len(symbols), _ESCAPE_BLOCK):
        first, stop, largest = u64(start), u64(min(start + _ESCAPE_BLOCK, len(symbols))), np.uint8(0)
        for i in range(first, stop):
            largest = max(largest, symbols[i])
        if largest == ESCAPE:
            for i in range(first, stop):
                if symbols[i] == ESCAPE:
                    if count < len(words):
                        out[i] = words[count]
                    count += 1
    return count
