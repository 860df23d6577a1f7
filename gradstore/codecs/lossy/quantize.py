import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from gradstore.codecs.base import Choice, IntRange
from gradstore.codecs.lossy.base import Hints, LossyCodec, Parts, Shape, part
from gradstore.codecs.lossy.pieces import in_pieces
from gradstore.errors import CorruptError
from gradstore.runtime.deferred import deferred_finite_kernel, deferred_kernel, deferred_summing_kernel
from gradstore.values.dtypes import Array


@dataclass(frozen=True, kw_only=True)
class Quantize(LossyCodec):
    """Rounds each run of `block` values to `2**bits` evenly spaced levels between its minimum and maximum.

    Example: `"quantize:bits=4"`. Parts: `codes`, `block`, and for each block `scale` and `zero_point`; a value is
    `zero_point + scale * code`. Under feedback, scale and zero point are refitted to the codes by least squares,
    because levels at a block's extremes can make the error larger than the signal.
    """

    bits: Annotated[int, Choice((8, 4, 2, 1))] = 8
    block: Annotated[int, IntRange(2, 1 << 31)] = 256

    id = "quantize"
    contractive = _ignores_positions = True

    def compress(self, values: Array, hints: Hints) -> Parts | None:
        flat, codes = values.reshape(-1), np.empty(values.size, np.uint8)
        low, scale = np.empty((2, -(-len(flat) // self.block)), flat.dtype)
        block, levels, limits = self.block, (1 << self.bits) - 1, np.finfo(flat.dtype)

        def quantize(piece: slice) -> bool:
            blocks = _blocks_of(piece, block)
            ranges = low[blocks], scale[blocks]
            _extremes(flat[piece], block, *ranges)
            is_in_range = _round(flat[piece], block, levels, limits.tiny, limits.max, *ranges, codes[piece])
            if is_in_range and hints.feedback:
                _fit(flat[piece], block, codes[piece], *ranges)
            return is_in_range

        if not all(in_pieces(quantize, len(flat), block)):
            return None
        return {"codes": codes.reshape(values.shape), "block": np.array(self.block), "scale": scale, "zero_point": low}

    @staticmethod
    def decompress(parts: Parts, shape: Shape) -> Array:
        block, size = int(part(parts, "block", "i", ())), math.prod(shape)
        if not 0 < block <= 1 << 31:
            raise CorruptError(f"a quantize payload has blocks of {block} values")
        kind = np.float64 if part(parts, "scale", "f", (None,)).itemsize == 8 else np.float32
        scale, low = (part(parts, name, "f", (-(-size // block),)).astype(kind) for name in ("scale", "zero_point"))
        codes, values = part(parts, "codes", "u", shape).astype(np.uint8, copy=False).reshape(-1), np.empty(size, kind)

        def expand(piece: slice) -> None:
            blocks = _blocks_of(piece, block)
            _expand(codes[piece], block, low[blocks], scale[blocks], values[piece])

        in_pieces(expand, size, block)
        return values


def _blocks_of(piece: slice, block: int) -> slice:
    return slice(piece.start // block, -(-piece.stop // block))


@deferred_finite_kernel
def _extremes(values: Array, block: int, low: Array, high: Array) -> None:
    for b in range(len(low)):
        source = values[b * block : (b + 1) * block]
        least = most = source[0]
        for i in range(len(source)):
            least, most = source[i] if source[i] < least else least, source[i] if source[i] > most else most
        low[b], high[b] = least, most


@deferred_kernel
def _round(
    values: Array, block: int, levels: int, tiny: float, most: float, low: Array, scale: Array, codes: Array
) -> bool:
    """At first, `scale` holds each block's maximum. Returns False if a block's range overflows the float type."""
    for b in range(len(low)):
        source, target = values[b * block : (b + 1) * block], codes[b * block : (b + 1) * block]
        least = np.float64(low[b])
        span = np.float64(scale[b]) - least
        if span > most:
            return False
        scale[b] = span / levels
        if scale[b] >= tiny:
            inverse = 1 / np.float64(scale[b])
            for i in range(len(source)):
                target[i] = min(np.int32((source[i] - least) * inverse + 0.5), np.int32(levels))
        elif span:  # a denormal scale is imprecise; round it up, so that the levels reach the maximum
            scale[b] = np.nextafter(scale[b], most)
            for i in range(len(source)):
                target[i] = np.int32((source[i] - least) / scale[b] + 0.5)
        else:
            target[:] = 0
    return True


@deferred_summing_kernel
def _fit(values: Array, block: int, codes: Array, low: Array, scale: Array) -> None:
    """Refit `low` and `scale` by least squares, in units of the block's step so that no sum overflows."""
    for b in range(len(low)):
        source, coded = values[b * block : (b + 1) * block], codes[b * block : (b + 1) * block]
        least, step, count = np.float64(low[b]), np.float64(scale[b] if scale[b] else 1), len(source)
        c = cc = x = cx = 0.0
        for i in range(count):
            code, value = np.float64(np.int32(coded[i])), (source[i] - least) / step
            c, cc, x, cx = c + code, cc + code * code, x + value, cx + code * value
        if count * cc > c * c:
            slope = (count * cx - c * x) / (count * cc - c * c)
            low[b], scale[b] = least + step * ((x - slope * c) / count), step * slope


@deferred_kernel
def _expand(codes: Array, block: int, low: Array, scale: Array, values: Array) -> None:
    """Dequantize in float64, one IEEE operation at a time, and round the result to the type of `scale`."""
    for b in range(len(low)):
        source, target = codes[b * block : (b + 1) * block], values[b * block : (b + 1) * block]
        least, step = np.float64(low[b]), np.float64(scale[b])
        for i in range(len(source)):
            target[i] = least + step * np.float64(np.int32(source[i]))
