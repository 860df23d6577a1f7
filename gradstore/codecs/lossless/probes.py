"""Probes: a few values stored with each array, so that the next put can judge it as a base without decoding it."""

import math
from functools import lru_cache

import numpy as np

from gradstore.values.dtypes import Array, DType

MIN_WORDS = 512  # a smaller array cannot save as many bytes as the link to a base takes
# A chain of bases makes a cold get many times slower, so a base must save at least this share of the raw size. The
# threshold for probes is lower, because they show neither a second base nor more than eight significant bits.
MIN_GAIN_SHARE = 0.047
MIN_PROBED_GAIN_SHARE = 0.039
BASE_LINK_BITS = 4096
_PROBE = np.dtype("<u2")


@lru_cache(1024)
def positions(size: int, count: int) -> Array:
    """`count` sample indices below `size`, spread by the golden ratio so that they align with no row length."""
    if size <= count:
        return np.arange(size)
    return np.array([(i * 0x9E3779B9 & 0xFFFFFFFF) * size >> 32 for i in range(1, count + 1)])


def take(matrix: Array, dtype: DType) -> bytes:
    """Sample 16 bits from each of up to 128 words: the top bits of floats, and the low bits of integers."""
    if matrix.size < MIN_WORDS:
        return b""
    sample = matrix.flat[positions(matrix.size, min(max(math.isqrt(matrix.size) // 4, 16), 128))]
    if dtype.is_float and dtype.word_size > 2:
        sample = sample >> 8 * dtype.word_size - 16
    return sample.astype(_PROBE).tobytes()


def shows_gain(probe: bytes, base_probe: bytes, dtype: DType, size: int) -> bool:
    if not probe or len(probe) != len(base_probe):
        return False
    words, base = np.frombuffer(probe, _PROBE), np.frombuffer(base_probe, _PROBE)
    nonzero = int(np.count_nonzero(words))
    same = int(np.count_nonzero((words == base) & (words != 0)))
    if not nonzero or not dtype.mantissa or same * 2 > nonzero:
        return same * 4 > nonzero
    from gradstore.codecs.lossless import predictor

    _, gain = predictor.fit(words, base, base, 7 if dtype.mantissa == 23 else dtype.mantissa)
    overfit = 4 / math.sqrt(nonzero)  # a fit to a few values always shows some gain by chance
    return gain > (MIN_PROBED_GAIN_SHARE * 8 * dtype.word_size + overfit) * nonzero / len(words) + BASE_LINK_BITS / size
