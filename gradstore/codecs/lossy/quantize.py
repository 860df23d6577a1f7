"""The codec `quantize`."""

import math
from dataclasses import dataclass

import numpy as np

from gradstore.codecs import options
from gradstore.codecs.lossy.base import Hints, LossyCodec, Parts, Shape, part
from gradstore.errors import CorruptError
from gradstore.runtime.deferred import deferred_finite_kernel, deferred_kernel, deferred_summing_kernel
from gradstore.values.dtypes import Array


@dataclass(frozen=True, kw_only=True)
class Quantize(LossyCodec):
    """Rounds to evenly spaced levels, from the least to the greatest value of each block.

    Parts: `codes`, `block`, and for each block `scale` and `zero_point`. A value is `zero_point + scale * code`.
    Under feedback those two are then fitted to the codes, since levels at a block's extremes can add more error
    than there was signal.
    """

    bits: int = 8
    block: int = 256

    id = "quantize"
    contractive = _ignores_places = True

    def __post_init__(self) -> None:
        if self.bits not in (8, 4, 2, 1):
            options.refuse(self, "bits", "8, 4, 2 or 1")
        options.integer(self, "bits", 1, 8)
        options.integer(self, "block", 2, 1 << 31)

    def compress(self, values: Array, hints: Hints) -> Parts | None:
        flat, codes = values.reshape(-1), np.empty(values.size, np.uint8)
        low, scale = np.empty((2, -(-len(flat) // self.block)), flat.dtype)
        _extremes(flat, self.block, low, scale)
        limits = np.finfo(flat.dtype)
        if not _round(flat, self.block, (1 << self.bits) - 1, limits.tiny, limits.max, low, scale, codes):
            return None
        if hints.feedback:
            _fit(flat, self.block, codes, low, scale)
        return {"codes": codes.reshape(values.shape), "block": np.array(self.block), "scale": scale, "zero_point": low}

    @staticmethod
    def decompress(parts: Parts, shape: Shape) -> Array:
        block, size = int(part(parts, "block", "i", ())), math.prod(shape)
        if not 0 < block <= 1 << 31:
            raise CorruptError(f"its blocks have {block} values")
        kind = np.float64 if part(parts, "scale", "f", (None,)).itemsize == 8 else np.float32
        scale, low = (part(parts, name, "f", (-(-size // block),)).astype(kind) for name in ("scale", "zero_point"))
        values = np.empty(size, kind)
        _expand(part(parts, "codes", "u", shape).astype(np.uint8, copy=False).reshape(-1), block, low, scale, values)
        return values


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
    """`scale` holds each block's greatest value at first. False if a block spans more than a float can."""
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
        elif span:  # a denormal scale is coarse: rounded down, its levels would stop short of the greatest value
            scale[b] = np.nextafter(scale[b], most)
            for i in range(len(source)):
                target[i] = np.int32((source[i] - least) / scale[b] + 0.5)
        else:
            target[:] = 0
    return True


@deferred_summing_kernel
def _fit(values: Array, block: int, codes: Array, low: Array, scale: Array) -> None:
    """Least squares, in units of the block's step so that no sum overflows."""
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
    """In float64, one rounded operation at a time; the result is then rounded to the type of `scale`."""
    for b in range(len(low)):
        source, target = codes[b * block : (b + 1) * block], values[b * block : (b + 1) * block]
        least, step = np.float64(low[b]), np.float64(scale[b])
        for i in range(len(source)):
            target[i] = least + step * np.float64(np.int32(source[i]))
