"""The scaled mode, for floats on their own: entropy-code each level relative to the one expected there.

    word    = sign | level | low bits | dead bits
    symbol  = level - expected + 160, if that lies in 2..254; 0 for +0.0, 1 for -0.0, else 255 (an escape)
    rest    = sign | low bits: noise, so it is only packed

Where zeros are common they get no rest; where no value is negative the rest has no sign.
"""

import numpy as np

from gradstore.codecs.lossless import bitpack
from gradstore.codecs.lossless.scales import LEVEL_BITS, Survey, dead_bits, read_scales
from gradstore.codecs.streams import Reader, Writer
from gradstore.errors import CorruptError
from gradstore.runtime.jit import helper, kernel, shl, shr
from gradstore.values.dtypes import Array, DType

CENTRE = 160
ESCAPE = 255


def encode(body: Writer, tile: Array, dtype: DType) -> int:
    """Code the tile, and return how many values had to be escaped."""
    found, word_bits, shift = Survey(tile, dtype), 8 * tile.itemsize, dtype.mantissa - LEVEL_BITS
    dead, signed = dead_bits(found.used_bits, shift), found.used_bits >> word_bits - 1
    squeezed = (tile.size - found.nonzero) * 128 > tile.size
    symbols, rest = np.empty(tile.shape, np.uint8), np.empty(tile.size, tile.dtype)
    escapes = _split(tile, shift, dead, *found.scales, symbols, rest.reshape(tile.shape))
    if squeezed:
        rest = rest[: _squeeze(symbols.reshape(-1), rest)]
    width = shift - dead + signed
    packed = np.zeros(bitpack.packed_length(len(rest), width, word_bits), tile.dtype)
    bitpack.pack(rest, width, packed)

    body.varint(dead << 2 | signed << 1 | squeezed, escapes)
    found.write_scales(body)
    body.stream(symbols)
    body.array(packed)
    if escapes:
        body.array(tile[symbols == ESCAPE])
    return escapes


def decode(reader: Reader, dtype: DType, out: Array) -> None:
    shift = dtype.mantissa - LEVEL_BITS
    flags, escapes = reader.varint(shift << 2 | 3), reader.varint(out.size)
    dead, signed, squeezed = flags >> 2, flags >> 1 & 1, flags & 1
    scales, symbols = read_scales(reader, out.shape), reader.stream(out.size)
    count, width = int(np.count_nonzero(symbols > 1)) if squeezed else out.size, shift - dead + signed
    packed = reader.array(bitpack.packed_length(count, width, 8 * out.itemsize), out.dtype)
    _join(symbols, packed, count, width, shift, dead, *scales, out)
    if escapes:
        positions = np.flatnonzero(symbols == ESCAPE)
        if len(positions) != escapes:
            raise CorruptError("a scaled chunk miscounts its escapes")
        out.reshape(-1)[positions] = reader.array(escapes, out.dtype)


@kernel
def _split(
    tile: Array, shift: int, dead: int, level: int, rows: Array, columns: Array, symbols: Array, rest: Array
) -> int:
    """Fill `symbols` and `rest`, and count the escapes."""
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
    symbols: Array,
    packed: Array,
    count: int,
    width: int,
    shift: int,
    dead: int,
    level: int,
    rows: Array,
    columns: Array,
    out: Array,
) -> None:
    """Unpack `count` rests into `out` and turn them into words there. Escapes are left for the caller."""
    flat, grid = out.reshape(-1), symbols.reshape(out.shape)
    bitpack.unpack(packed, width, flat[:count])
    if count < len(flat):
        _spread(symbols, count, flat)
    word, top = out.dtype.type, 8 * out.itemsize - 1
    low = word((1 << shift) - 1)
    for i in range(out.shape[0]):
        expected = word(level + rows[i] - 256 - CENTRE)
        for j in range(out.shape[1]):
            symbol, rest = word(grid[i, j]), shl(out[i, j], dead)
            own = word(symbol + expected + columns[j])
            whole = word(shl(shr(rest, shift), top) | shl(own, shift) | rest & low)
            out[i, j] = whole if symbol > word(1) else shl(symbol, top)


@kernel
def _squeeze(symbols: Array, rest: Array) -> int:
    """Move the rests of the non-zero values to the front, and count them."""
    count = np.uint64(0)
    for i in range(len(rest)):
        rest[count] = rest[i]
        count += np.uint64(symbols[i] > 1)
    return int(np.int64(count))


@helper
def _spread(symbols: Array, count: int, rest: Array) -> None:
    """Undo `_squeeze`, from the back. A zero is left with some other value's rest, which `_join` ignores."""
    at = np.uint64(count)
    for back in range(1, len(rest) + 1):
        i = np.uint64(len(rest) - back)
        at -= np.uint64(symbols[i] > 1)
        rest[i] = rest[at]
