"""Tell from a sample whether a tile's floats are more than noise with a scale, so that other modes are worth trying."""

from typing import NamedTuple

import numpy as np

from gradstore.runtime.jit import kernel, shl, shr
from gradstore.values.dtypes import Array, DType

SAMPLE = 256


class Texture(NamedTuple):
    repetitive: bool
    """Values recur more than by chance: they are quantised, or rows are copies."""
    rounded: bool
    """Many float32 values, but not all, end in zeros: sums of 16-bit gradients, or a mix of precisions."""


def texture(tile: Array, dtype: DType) -> Texture:
    repeats, round_share, dead = _sample(tile.reshape(-1), dtype.mantissa)
    by_chance = 24 / 2 ** (dtype.mantissa - dead)
    # Where the whole sample ends in zeros, one value outside it may still not, and so revive the dead bits.
    rounded = dtype.mantissa == 23 and round_share > 1 / 16
    if rounded and dead >= 8:
        rounded = bool(np.bitwise_or.reduce(tile, axis=None) & (1 << dead) - 1) or dead < 13
    return Texture(repeats > min(1 / 16 + by_chance, 0.5), rounded)


@kernel
def _sample(words: Array, mantissa: int) -> tuple[float, float, int]:
    """Of the sampled non-zero words: the share seen before, the share that end in a zero byte, and their dead bits."""
    seen = np.zeros(4096, words.dtype)
    repeats, round_words, count, used, dead = 0, 0, 0, np.uint32(1 << mantissa), 0
    for i in range(0, len(words), len(words) // SAMPLE | 1):
        if shl(words[i], 1):
            slot = shr(np.uint32(words[i] * 2654435761), 20)
            repeats, round_words = repeats + (seen[slot] == words[i]), round_words + (words[i] & 0xFF == 0)
            seen[slot], used, count = words[i], np.uint32(used | words[i]), count + 1
    while not shr(used, dead) & 1:
        dead += 1
    return repeats / max(count, 1), round_words / max(count, 1), dead
