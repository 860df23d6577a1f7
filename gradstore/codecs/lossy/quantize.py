"""The codec `quantize`."""

import math
from dataclasses import dataclass

import numpy as np

from gradstore.codecs import options
from gradstore.codecs.lossy.base import Hints, LossyCodec, Parts, Shape, part
from gradstore.errors import CorruptError
from gradstore.runtime.deferred import deferred_kernel
from gradstore.values.dtypes import Array


@dataclass(frozen=True)
class Quantize(LossyCodec):
    """Rounds to evenly spaced levels, from the least to the greatest value of each block.

    Parts: `codes`, `block`, and for each block `scale` and `zero_point`. A value is `zero_point + scale * code`.
    """

    bits: int = 8
    block: int = 256

    id = "quantize"
    ignores_places = True

    def __post_init__(self) -> None:
        if self.bits not in (8, 4, 2, 1):
            options.refuse(self, "bits", "8, 4, 2 or 1")
        options.integer(self, "bits", 1, 8)
        options.integer(self, "block", 2, 1 << 31)

    def compress(self, values: Array, hints: Hints) -> Parts | None:
        flat, levels = values.reshape(-1), (1 << self.bits) - 1
        starts = np.arange(0, len(flat), self.block)
        low, high = np.minimum.reduceat(flat, starts), np.maximum.reduceat(flat, starts)
        step = (high.astype(np.float64) - low) / levels
        if (np.abs(step * levels) > np.finfo(flat.dtype).max).any():  # no scale spans the whole range of floats
            return None
        scale = step.astype(flat.dtype)
        # A denormal scale is so coarse that, rounded down, its levels would stop well short of the greatest value.
        is_coarse = (scale < np.finfo(flat.dtype).tiny) & (high > low)
        scale[is_coarse] = np.nextafter(scale[is_coarse], np.inf)
        codes = np.empty(len(flat), np.uint8)
        _round(flat, self.block, levels, low, scale, codes)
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


@deferred_kernel
def _round(values: Array, block: int, levels: int, low: Array, scale: Array, codes: Array) -> None:
    for b in range(len(low)):
        source, target = values[b * block : (b + 1) * block], codes[b * block : (b + 1) * block]
        least, step = np.float64(low[b]), np.float64(scale[b] if scale[b] else 1)
        for i in range(len(source)):
            target[i] = min(np.int32((source[i] - least) / step + 0.5), np.int32(levels))


@deferred_kernel
def _expand(codes: Array, block: int, low: Array, scale: Array, values: Array) -> None:
    """In float64, one rounded operation at a time; the result is then rounded to the type of `scale`."""
    for b in range(len(low)):
        source, target = codes[b * block : (b + 1) * block], values[b * block : (b + 1) * block]
        least, step = np.float64(low[b]), np.float64(scale[b])
        for i in range(len(source)):
            target[i] = least + step * np.float64(np.int32(source[i]))
