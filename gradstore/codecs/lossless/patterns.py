"""Detect, from a sample, patterns in a tile's floats that make a mode other than `scaled` worth trying."""

from typing import NamedTuple

import numpy as np

from gradstore.runtime.jit import helper, kernel, shl, shr
from gradstore.values.dtypes import Array, DType

SAMPLE = 256


class Patterns(NamedTuple):
    repetitive: bool
    """Values repeat more often than by chance: they are quantised, or rows or columns are duplicated."""
    rounded: bool
    """Many float32 values, but not all, end in zero bits: sums of 16-bit gradients, or a mix of precisions."""
    rescaled: bool
    """Float32 mantissas repeat but do not end in zero bits: 16-bit gradients multiplied by a constant."""
    denormal: bool
    """Many float16 values are denormal, and use all of their bits."""


def detect(tile: Array, dtype: DType) -> Patterns:
    repeats, copies, mantissas, round_share, denormal_share, dead = _sample(tile, dtype.mantissa)
    by_chance, is_float32 = 24 / 2 ** (dtype.mantissa - dead), dtype.mantissa == 23
    rounded = is_float32 and round_share > 1 / 16
    if rounded and dead >= 13:  # the low bits are zero in the sample, but may be set elsewhere in the tile
        rounded = bool(np.bitwise_or.reduce(tile, axis=None) & (1 << dead) - 1)
    repetitive = repeats > min(1 / 16 + by_chance, 0.5) or copies > 1 / 8
    rescaled = is_float32 and dead < 8 and mantissas > 1 / 20
    return Patterns(repetitive, rounded, rescaled, dtype.mantissa == 10 and not dead and denormal_share > 1 / 32)


@helper
def _line_hash(a: int, b: int, c: int) -> int:
    """Hash three words, or return 0 if fewer than two are non-zero: duplicate zero rows gain nothing from zstd."""
    return (a * 40503 + b) * 40503 + c if (shl(a, 1) != 0) + (shl(b, 1) != 0) + (shl(c, 1) != 0) > 1 else 0


@kernel
def _repeat_share(keys: Array) -> float:
    """The share of the non-zero keys that repeat an earlier key."""
    seen = np.zeros(4096, np.uint32)
    repeats = count = 0
    for key in keys:
        if key:
            slot = shr(np.uint32(key * 2654435761), 20)
            repeats, count, seen[slot] = repeats + (seen[slot] == key), count + 1, key
    return repeats / max(count, 16)


@kernel
def _sample(tile: Array, mantissa: int) -> tuple[float, float, float, float, float, int]:
    """Return the shares of repeated words, duplicate rows or columns, repeated mantissas, zero low bytes and
    denormals, and the number of low bits that are zero throughout the sample.
    """
    (height, width), words = tile.shape, tile.reshape(-1)
    stride, keys = len(words) // SAMPLE | 1, np.zeros((4, 2 * SAMPLE), np.uint32)
    round_words, count, used, dead = 0, 0, np.uint32(1 << mantissa), 0
    denormals = np.zeros(10)  # of float16, counted by their highest set bit
    for i in range(0, len(words), stride):
        if shl(words[i], 1):
            keys[0, count], keys[1, count] = words[i], words[i] & (1 << mantissa) - 1
            if mantissa == 10 and shr(shl(words[i], 1), mantissa + 1) == 0:
                denormals[int(np.log2(keys[1, count]))] += 1
            round_words, used, count = round_words + (words[i] & 0xFF == 0), np.uint32(used | words[i]), count + 1
    # Three words identify a row or a column, since all three are unlikely to match by chance.
    for i in range(min(height, SAMPLE)):
        keys[2, i] = _line_hash(tile[i, width // 4], tile[i, width // 2], tile[i, 3 * width // 4])
    for j in range(min(width, SAMPLE) if height > 2 else 0):
        keys[3, j] = _line_hash(tile[height // 4, j], tile[height // 2, j], tile[3 * height // 4, j])
    while not shr(used, dead) & 1:
        dead += 1
    copies = max(_repeat_share(keys[2]), _repeat_share(keys[3]))
    count, repeats = max(count, 1), _repeat_share(keys[0])
    for bit in range(0 if dead else len(denormals)):  # so few values lie in such an octave that they repeat by chance
        repeats -= (denormals[bit] - (2 << bit) * (1 - np.exp(-denormals[bit] / (2 << bit)))) / count
    return repeats, copies, _repeat_share(keys[1]), round_words / count, denormals.sum() / count, dead
