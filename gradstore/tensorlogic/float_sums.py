"""The kernel behind the statistics of float32, bfloat16 and float16."""

import numpy as np

from gradstore.runtime.jit import helper, shl, shr, summing_kernel
from gradstore.values.dtypes import Array

BLOCK = 4096  # stays in the first-level cache, and keeps 16-bit counters from overflowing

u32, i32, f64 = np.uint32, np.int32, np.float64


@helper
def _value(magnitude: np.uint32, sign: np.uint32, mantissa: int) -> np.float64:
    """Convert a float's bits with integer arithmetic, so that denormals count even if the process flushes them."""
    exponent = max(shr(magnitude, mantissa), u32(1))
    significand = i32(magnitude - shl(u32(exponent - u32(1)), mantissa))
    power = u32(exponent + u32(1023 - mantissa - (15 if mantissa == 10 else 127)) | shl(sign, 11))
    return f64(significand) * np.uint64(shl(np.uint64(power), 52)).view(f64)


@summing_kernel
def float_sums(words: Array, mantissa: int) -> tuple[float, float, float, int, int]:
    """Returns the finite values' sum of squares, sum and largest magnitude, and the counts of zeros and non-finites.

    Each word is a sign bit, an exponent, and `mantissa` low bits: 23 for float32, 7 for bfloat16, 10 for float16.
    """
    word, top = words.dtype.type, 8 * words.itemsize - 1
    mask, normal = word((1 << top) - 1), word(1 << mantissa)
    infinity = shl(shr(mask, mantissa), mantissa)
    squares = total = f64(0)
    largest, all_zeros, all_nonfinite = word(0), 0, 0
    for start in range(0, len(words), BLOCK):
        block = words[start : start + BLOCK]
        zeros = tiny = nonfinite = word(0)
        for i in range(len(block)):
            magnitude = word(block[i] & mask)
            zeros, tiny = word(zeros + word(magnitude == word(0))), word(tiny + word(magnitude < normal))
            nonfinite = word(nonfinite + word(magnitude >= infinity))
            largest = max(largest, magnitude if magnitude < infinity else word(0))
        if mantissa != 10 and tiny == zeros and not nonfinite:  # no denormals, so the CPU can convert them
            for i in range(len(block)):
                value = f64(u32(shl(u32(block[i]), 31 - top)).view(np.float32))
                squares, total = squares + value * value, total + value
        else:
            for i in range(len(block)):
                finite = u32(block[i] & mask) if word(block[i] & mask) < infinity else u32(0)
                value = _value(finite, shr(u32(block[i]), top), mantissa)
                squares, total = squares + value * value, total + value
        all_zeros, all_nonfinite = all_zeros + int(i32(zeros)), all_nonfinite + int(i32(nonfinite))
    return squares, total, _value(u32(largest), u32(0), mantissa), all_zeros, all_nonfinite
