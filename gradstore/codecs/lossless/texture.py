"""Tell from a sample whether a tile's floats are more than noise with a scale, so that other modes are worth trying."""

from typing import NamedTuple

import numpy as np

from gradstore.runtime.jit import helper, kernel, shl, shr
from gradstore.values.dtypes import Array, DType

SAMPLE = 256


class Texture(NamedTuple):
    repetitive: bool
    """Values recur more than by chance: they are quantised, or rows or columns are copies."""
    rounded: bool
    """Many float32 values, but not all, end in zeros: sums of 16-bit gradients, or a mix of precisions."""
    rescaled: bool
    """Float32 mantissas recur, though they do not end in zeros: 16-bit gradients times a constant."""


def texture(tile: Array, dtype: DType) -> Texture:
    repeats, copies, mantissas, round_share, dead = _sample(tile, dtype.mantissa)
    by_chance, is_wide = 24 / 2 ** (dtype.mantissa - dead), dtype.mantissa == 23
    rounded = is_wide and round_share > 1 / 16
    if rounded and dead >= 13:  # one value outside the sample is enough to revive the dead bits
        rounded = bool(np.bitwise_or.reduce(tile, axis=None) & (1 << dead) - 1)
    repetitive = repeats > min(1 / 16 + by_chance, 0.5) or copies > 1 / 8
    return Texture(repetitive, rounded, is_wide and dead < 8 and mantissas > 1 / 20)


@helper
def _key(a: int, b: int, c: int) -> int:
    """Zero unless two of the words are non-zero: lines of zeros are alike, but no gain for zstd."""
    return (a * 40503 + b) * 40503 + c if (shl(a, 1) != 0) + (shl(b, 1) != 0) + (shl(c, 1) != 0) > 1 else 0


@kernel
def _repeat_share(keys: Array) -> float:
    """Of the keys that are not zero."""
    seen = np.zeros(4096, np.uint32)
    repeats = count = 0
    for key in keys:
        if key:
            slot = shr(np.uint32(key * 2654435761), 20)
            repeats, count, seen[slot] = repeats + (seen[slot] == key), count + 1, key
    return repeats / max(count, 16)


@kernel
def _sample(tile: Array, mantissa: int) -> tuple[float, float, float, float, int]:
    """The shares of repeated words, copied lines, repeated mantissas and zero low bytes; and the dead bits."""
    (height, width), words = tile.shape, tile.reshape(-1)
    stride, keys = len(words) // SAMPLE | 1, np.zeros((4, 2 * SAMPLE), np.uint32)
    round_words, count, used, dead = 0, 0, np.uint32(1 << mantissa), 0
    for i in range(0, len(words), stride):
        if shl(words[i], 1):
            keys[0, count], keys[1, count] = words[i], words[i] & (1 << mantissa) - 1
            round_words, used, count = round_words + (words[i] & 0xFF == 0), np.uint32(used | words[i]), count + 1
    # A row or a column is told by three of its words, which are all alike by chance only in a copy.
    for i in range(min(height, SAMPLE)):
        keys[2, i] = _key(tile[i, width // 4], tile[i, width // 2], tile[i, 3 * width // 4])
    for j in range(min(width, SAMPLE) if height > 2 else 0):
        keys[3, j] = _key(tile[height // 4, j], tile[height // 2, j], tile[3 * height // 4, j])
    while not shr(used, dead) & 1:
        dead += 1
    copies = max(_repeat_share(keys[2]), _repeat_share(keys[3]))
    return _repeat_share(keys[0]), copies, _repeat_share(keys[1]), round_words / max(count, 1), dead
