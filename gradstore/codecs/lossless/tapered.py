"""The tapered mode, for float16 with many denormals.

The scaled mode takes the top bits of a float for its logarithm, which fails for a denormal. Here each magnitude m is
split after its three highest significant bits, wherever those are:

    width  = bit_length(m) - 3, clamped to the range 0 to 8
    level  = (m >> width) + 4 * width
    coarse = sign << 15 | level << 5

A level counts quarter octaves from m = 4 up, and is m itself below that. The coarse words are coded in the scaled mode
as if they were bfloat16. The `width` low bits of each magnitude are noise, and follow as raw bits.
"""

import numpy as np

from gradstore.codecs.lossless import raw_bits, scaled
from gradstore.codecs.streams import Reader, Writer
from gradstore.codecs.tiles import read_only
from gradstore.runtime.jit import kernel, shl, shr
from gradstore.values.dtypes import DTYPES, Array

_COARSE = DTYPES["bfloat16"]

u32, i32 = np.uint32, np.int32


def encode(body: Writer, tile: Array) -> int:
    """Encode the tile, and return the number of escapes."""
    coarse, widths, raw = np.empty_like(tile), np.empty(tile.size, np.uint8), np.empty(tile.size, u32)
    _split(tile.reshape(-1), coarse.reshape(-1), widths, raw)
    escapes = scaled.encode(body, read_only(coarse), _COARSE)
    raw_bits.write(body, widths, raw)
    return escapes


def decode(reader: Reader, out: Array) -> None:
    scaled.decode(reader, _COARSE, out)
    _expand(words := out.reshape(-1), widths := np.empty(out.size, np.uint8))
    raw_bits.add(reader, widths, 0, 0, words)


@kernel
def _split(words: Array, coarse: Array, widths: Array, raw: Array) -> None:
    for i in range(len(words)):
        magnitude = u32(words[i] & u32(0x7FFF))
        length = i32(i32(shr(np.float32(i32(magnitude)).view(u32), 23)) - 126)  # the conversion finds the highest bit
        width = min(max(i32(length - 3), i32(0)), i32(8))
        coarse[i] = u32(words[i] & u32(0x8000)) | shl(u32(shr(magnitude, width) + u32(4 * width)), 5)
        widths[i], raw[i] = width, magnitude & u32(shl(u32(1), width) - u32(1))


@kernel
def _expand(words: Array, widths: Array) -> None:
    """Turn coarse words into float16 words whose raw bits are still zero, and compute the widths of those bits."""
    for i in range(len(words)):
        level = shr(u32(words[i] & u32(0x7FFF)), 5)
        width = min(max(i32(i32(shr(level, 2)) - 1), i32(0)), i32(8))
        words[i], widths[i] = u32(words[i] & u32(0x8000)) | shl(u32(level - u32(4 * width)), width), width
