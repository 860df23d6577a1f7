"""Probes: a few values kept with each array, so that the next step can judge it as a base without decoding it."""

import math
from functools import lru_cache

import numpy as np

from gradstore.values.dtypes import Array, DType

MIN_WORDS = 512  # a smaller array cannot earn the price of a base link
# A chain of bases makes a cold get many times slower, so a slight gain is not worth it. Probes are held
# to less, since they show neither a second base nor more than eight bits of a value.
MIN_GAIN_SHARE = 0.047
MIN_PROBED_GAIN_SHARE = 0.039
BASE_LINK_BITS = 4096
_PROBE = np.dtype("<u2")


@lru_cache(1024)
def positions(size: int, count: int) -> Array:
    """Places spread by the golden ratio, which falls into step with no row length."""
    if size <= count:
        return np.arange(size)
    return np.array([(i * 0x9E3779B9 & 0xFFFFFFFF) * size >> 32 for i in range(1, count + 1)])


def take(matrix: Array, dtype: DType) -> bytes:
    """Sixteen bits of up to 128 words: the top ones of floats, the low ones of integers."""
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
    live = int(np.count_nonzero(words))
    same = int(np.count_nonzero((words == base) & (words != 0)))
    if not live or not dtype.mantissa or same * 2 > live:
        return same * 4 > live
    from gradstore.codecs.lossless import prediction

    _, gain = prediction.fit(words, base, base, 7 if dtype.mantissa == 23 else dtype.mantissa)
    luck = 4 / math.sqrt(live)  # a fit to few values always finds something
    return gain > (MIN_PROBED_GAIN_SHARE * 8 * dtype.word_size + luck) * live / len(words) + BASE_LINK_BITS / size
