"""The predicted mode: encode each float relative to its prediction, given the expected size of the prediction error.

For each element, the number line is divided into *bins* whose width is a power of two near a third of the expected
error. `floor` is the exponent at which adjacent floats are one bin apart. Above that exponent every float has its own
bin. Below it a bin holds 2**k floats, and k raw bits select one. With P mantissa bits in use and an exponent e >= 1:

    k      = max(floor - e, 0)
    bin    = (magnitude - ((min(e, floor) - 1) << P)) >> k,  inverted (~) for a negative value
    symbol = bin(x) - bin(prediction) + 128, if that lies in 2..254; 0 for +0.0, 1 for -0.0, else 255

The two bins next to zero span many exponents. A value in them stores its exponent as a *depth*, `floor - P - 1 - e`,
and its whole mantissa as raw bits. The symbol 255 is an escape: the whole word is stored at the end of the chunk.
"""

from collections.abc import Sequence

import numpy as np

from gradstore.codecs.lossless import predictor, raw_bits
from gradstore.codecs.lossless.probes import MIN_GAIN_SHARE, positions
from gradstore.codecs.lossless.raw_bits import DEEP
from gradstore.codecs.lossless.scaled import ESCAPE, TileStatistics, dead_bits, place_escapes, read_scales
from gradstore.codecs.streams import Reader, Writer
from gradstore.codecs.tiles import read_only
from gradstore.runtime.jit import helper, kernel, shl, shr
from gradstore.values.dtypes import DTYPES, Array, DType

CENTRE = 128
SAMPLE = 512
_BIAS = 64
_FLOAT16_LEVELS = 4 * (127 - 15)  # a value's level as a bfloat16 exceeds its level as a float16 by this much

u32, i32 = np.uint32, np.int32


def weights_for(tile: Array, dtype: DType, bases: Sequence[Array]) -> predictor.BaseWeights | None:
    """Fit the weights that predict the tile from its bases, or return None if the bases would save too little."""
    sample = positions(tile.size, SAMPLE)
    words, first, second = (array.reshape(-1)[sample] for array in (tile, bases[0], bases[:2][-1]))
    weights, gain = predictor.fit(words, first, second, dtype.mantissa)
    nonzero_share = np.count_nonzero(words) / len(words)
    return weights if gain > MIN_GAIN_SHARE * 8 * tile.itemsize * nonzero_share else None


def encode(body: Writer, tile: Array, dtype: DType, predicted: Array) -> bool:
    """Encode the tile. Returns False, having written nothing, if more than an eighth of the values are escapes."""
    predicted = read_only(predicted)
    sizes = read_only(predictor.error_sizes(tile, predicted, dtype.mantissa))
    errors = TileStatistics(sizes, DTYPES["bfloat16"], _FLOAT16_LEVELS if dtype.name == "float16" else 0)
    dead = dead_bits(int(np.bitwise_or.reduce(tile, axis=None)), dtype.mantissa)

    symbols, widths, raw = np.empty(tile.shape, np.uint8), np.empty(tile.shape, np.uint8), np.empty(tile.shape, u32)
    _split(tile, predicted, dtype.mantissa - dead, dead, *errors.scales, symbols, widths, raw)
    escapes = tile[symbols == ESCAPE]
    if len(escapes) * 8 > tile.size:
        return False

    body.varint(dead)
    errors.write_scales(body)
    body.stream(symbols)
    raw_bits.write(body, widths.reshape(-1), raw.reshape(-1))
    body.array(escapes)
    return True


def decode(reader: Reader, dtype: DType, predicted: Array, out: Array) -> None:
    dead, predicted = reader.varint(dtype.mantissa), read_only(predicted)
    scales, precision = read_scales(reader, out.shape), dtype.mantissa - dead
    symbols, widths = reader.stream(out.size), np.empty(out.shape, np.uint8)
    _join(symbols.reshape(out.shape), predicted, precision, dead, *scales, widths, out)
    raw_bits.add(reader, widths.reshape(-1), precision, dead, out.reshape(-1))
    place_escapes(symbols, reader.remainder(out.dtype), out)


@helper
def _row_level(level: int, precision: int) -> np.uint32:
    """_BIAS keeps the level positive, so that `_floor` needs no signed shift, which numba would widen to 64 bits."""
    return u32(level - 256 + 4 * (precision + _BIAS))


@helper
def _floor(row_level: np.uint32, column: np.uint8) -> np.int32:
    """`(level >> 2) + precision`, clamped to the range 1 to 255."""
    return min(max(i32(shr(u32(row_level + column), 2) - u32(_BIAS)), i32(1)), i32(255))


@helper
def _magnitude(word: np.uint32, top: int, dead: int) -> np.uint32:
    return u32(shr(shl(word, 32 - top), 32 - top + dead))


@helper
def _bin(magnitude: np.uint32, sign: np.uint32, floor: np.int32, precision: int) -> tuple[np.uint32, np.int32]:
    """Return a value's signed bin and its number of raw bits, k."""
    exponent = min(max(i32(shr(magnitude, precision)), i32(1)), floor)
    k = i32(floor - exponent)
    index = shr(u32(magnitude - shl(u32(exponent - 1), precision)), min(k, i32(31)))
    return u32(index ^ u32(-i32(sign))), k


@kernel
def _split(
    tile: Array, predicted: Array, precision: int, dead: int, level: int, rows: Array, columns: Array,
    symbols: Array, widths: Array, raw: Array,
) -> None:  # fmt: skip
    """Compute each value's symbol, raw bits and their width. `raw` has the bits in 0-22 and a depth in 24-31."""
    top, p = 8 * tile.itemsize - 1, i32(precision)
    for i in range(tile.shape[0]):
        row_level = _row_level(level + rows[i], precision)
        for j in range(tile.shape[1]):
            floor = _floor(row_level, columns[j])
            word, guess = u32(tile[i, j]), u32(predicted[i, j])
            magnitude, sign = _magnitude(word, top, dead), shr(word, top)
            own, k = _bin(magnitude, sign, floor, precision)
            expected, _ = _bin(_magnitude(guess, top, dead), shr(guess, top), floor, precision)
            symbol = u32(own - expected + u32(CENTRE))
            fits = u32(symbol - u32(2)) < u32(ESCAPE - 2)
            deep = (u32(own + u32(1)) <= u32(1)) & (floor > i32(p + 1))
            width = p if deep else k
            bits = u32(magnitude & u32(shl(u32(1), width) - u32(1)))
            depth = u32(floor - p - 1 - i32(shr(magnitude, precision)))
            coded = fits & (magnitude != 0)
            symbols[i, j] = (symbol if fits else u32(ESCAPE)) if magnitude else sign
            widths[i, j] = (i32(width + DEEP) if deep else width) if coded else i32(0)
            raw[i, j] = u32(bits | shl(depth, 24)) if coded else u32(0)


@kernel
def _join(
    symbols: Array, predicted: Array, precision: int, dead: int, level: int, rows: Array, columns: Array,
    widths: Array, out: Array,
) -> None:  # fmt: skip
    """Compute each value's width, and its word with raw bits and depth still zero. `raw_bits.add` completes it."""
    top, p = 8 * out.itemsize - 1, i32(precision)
    for i in range(out.shape[0]):
        row_level = _row_level(level + rows[i], precision)
        for j in range(out.shape[1]):
            floor = _floor(row_level, columns[j])
            symbol, guess = u32(symbols[i, j]), u32(predicted[i, j])
            expected, _ = _bin(_magnitude(guess, top, dead), shr(guess, top), floor, precision)
            own = u32(expected + symbol - u32(CENTRE))
            sign = shr(own, 31)
            index = u32(own ^ u32(-i32(sign)))
            # Converting to a float finds the highest set bit. The conversion is exact whenever k is above 0.
            length = max(i32(i32(shr(np.float32(i32(index)).view(u32), 23)) - 126), i32(0))
            k = min(max(i32(p + 1 - length), i32(0)), i32(floor - 1))
            deep = k > p
            k = p if deep else k
            magnitude = u32(shl(index, k) + shl(u32(floor - k - 1), precision))
            coded = u32(symbol - u32(2)) < u32(ESCAPE - 2)
            widths[i, j] = (i32(k + DEEP) if deep else k) if coded else i32(0)
            out[i, j] = u32(shl(sign, top) | shl(magnitude, dead)) if coded else shl(symbol, top)
