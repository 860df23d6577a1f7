"""The scaled mode, for floats on their own: entropy-code each level relative to the one expected there.

    word    = sign | level | low bits | dead bits
    symbol  = level - expected + 160, if that lies in 2..254; 0 for +0.0, 1 for -0.0, else 255 (an escape)
    rest    = sign | low bits: noise, so it is only packed

Where zeros are common they get no rest; where no value is negative the rest has no sign.
"""

import numpy as np

from gradstore.codecs.lossless import bitpack
from gradstore.codecs.lossless.scales import LEVEL_BITS, Scales, dead_bits, survey
from gradstore.codecs.streams import Reader, Writer
from gradstore.errors import CorruptError
from gradstore.runtime.jit import kernel, shl, shr
from gradstore.values.dtypes import Array, DType

CENTRE = 160
ESCAPE = 255
_SAMPLE = 256


def encode(body: Writer, tile: Array, dtype: DType) -> bool:
    """Code the tile. False if it does not look like noise with a scale, so that another mode may do better."""
    found, word_bits, shift = survey(tile, dtype), 8 * tile.itemsize, dtype.mantissa - LEVEL_BITS
    dead, signed = dead_bits(found.used_bits, shift), found.used_bits >> word_bits - 1
    squeezed = (tile.size - found.nonzero) * 128 > tile.size
    symbols, rest = np.empty(tile.shape, np.uint8), np.empty(tile.shape, tile.dtype)
    escapes = _split(tile, shift, dead, *found.scales.arguments(tile.shape), symbols, rest)
    rest = rest.reshape(-1)
    if squeezed:
        rest = rest[: _squeeze(symbols.reshape(-1), rest)]
    width = shift - dead + signed
    packed = np.zeros(bitpack.packed_length(len(rest), width, word_bits), tile.dtype)
    bitpack.pack(rest, width, packed)

    body.varint(dead << 2 | signed << 1 | squeezed, escapes)
    found.scales.write(body)
    body.stream(symbols)
    body.array(packed)
    if escapes:
        body.array(tile[symbols == ESCAPE])
    chance_repeats = 96 / 2 ** (dtype.mantissa - dead + 2)
    return escapes * 16 < tile.size and _repeat_share(tile.reshape(-1)) < min(1 / 16 + chance_repeats, 0.5)


def decode(reader: Reader, dtype: DType, out: Array) -> None:
    shift = dtype.mantissa - LEVEL_BITS
    flags, escapes = reader.varint(shift << 2 | 3), reader.varint(out.size)
    dead, signed, squeezed = flags >> 2, flags >> 1 & 1, flags & 1
    scales = Scales.read(reader, out.shape)
    symbols, flat = reader.stream(out.size), out.reshape(-1)
    count = int(np.count_nonzero(symbols > 1)) if squeezed else out.size
    if width := shift - dead + signed:
        packed = reader.array(bitpack.packed_length(count, width, 8 * out.itemsize), out.dtype)
        bitpack.unpack(packed, width, flat[:count])
    else:
        flat[:count] = 0
    if squeezed:
        _spread(symbols, count, flat)
    _join(symbols.reshape(out.shape), shift, dead, *scales.arguments(out.shape), out)
    if escapes:
        positions = np.flatnonzero(symbols == ESCAPE)
        if len(positions) != escapes:
            raise CorruptError("a scaled chunk miscounts its escapes")
        flat[positions] = reader.array(escapes, out.dtype)


@kernel
def _split(
    tile: Array, shift: int, dead: int, offset: int, rows: Array, columns: Array, symbols: Array, rest: Array
) -> int:
    """Fill `symbols` and `rest`, and count the escapes."""
    word, top = tile.dtype.type, 8 * tile.itemsize - 1
    magnitude, low = word((1 << top) - 1), word((1 << shift) - 1)
    escapes = np.int32(0)
    for i in range(tile.shape[0]):
        expected = word(offset + rows[i] - CENTRE)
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
def _join(symbols: Array, shift: int, dead: int, offset: int, rows: Array, columns: Array, out: Array) -> None:
    """Turn the rests in `out` into words. Escapes are left for the caller."""
    word, top = out.dtype.type, 8 * out.itemsize - 1
    low = word((1 << shift) - 1)
    for i in range(out.shape[0]):
        expected = word(offset + rows[i] - CENTRE)
        for j in range(out.shape[1]):
            symbol, rest = word(symbols[i, j]), shl(out[i, j], dead)
            level = word(symbol + expected + columns[j])
            whole = word(shl(shr(rest, shift), top) | shl(level, shift) | rest & low)
            out[i, j] = whole if symbol > word(1) else shl(symbol, top)


@kernel
def _squeeze(symbols: Array, rest: Array) -> int:
    """Move the rests of the non-zero values to the front, and count them."""
    count = np.uint64(0)
    for i in range(len(rest)):
        rest[count] = rest[i]
        count += np.uint64(symbols[i] > 1)
    return int(np.int64(count))


@kernel
def _spread(symbols: Array, count: int, rest: Array) -> None:
    """Undo `_squeeze`, from the back. A zero is left with some other value's rest, which `_join` ignores."""
    at = np.uint64(count)
    for back in range(1, len(rest) + 1):
        i = np.uint64(len(rest) - back)
        at -= np.uint64(symbols[i] > 1)
        rest[i] = rest[at]


@kernel
def _repeat_share(words: Array) -> float:
    """The share of a sample's non-zero words that an earlier one equals: high for quantised or copied values."""
    seen = np.zeros(4096, words.dtype)
    repeats, count = 0, 1
    for i in range(0, len(words), len(words) // _SAMPLE | 1):
        if shl(words[i], 1):
            slot = np.uint32(words[i] * 2654435761) >> 20
            repeats, count = repeats + (seen[slot] == words[i]), count + 1
            seen[slot] = words[i]
    return repeats / count
