"""The kernel behind the statistics of float32, bfloat16 and float16."""

import numpy as np

from gradstore.runtime.jit import helper, shl, shr, summing_kernel
from gradstore.values.dtypes import Array

u32, i32, f64 = np.uint32, np.int32, np.float64


@helper
def _value(magnitude: np.uint32, sign: np.uint32, mantissa: int) -> np.float64:
    """Built from integers, so a denormal counts whether or not the process flushes them."""
    exponent = max(shr(magnitude, mantissa), u32(1))
    significand = i32(magnitude - shl(u32(exponent - u32(1)), mantissa))
    power = u32(exponent + u32(1023 - mantissa - (15 if mantissa == 10 else 127)) | shl(sign, 11))
    return f64(significand) * np.uint64(shl(np.uint64(power), 52)).view(f64)


@summing_kernel
def float_sums(words: Array, mantissa: int) -> tuple[float, float, float, int, int]:
    """Of the finite values their sum of squares, sum and largest magnitude; then the zeros and the others."""
    top = 8 * words.itemsize - 1
    mask = u32((1 << top) - 1)
    infinity = shl(shr(mask, mantissa), mantissa)
    squares = total = f64(0)
    largest, zeros, nonfinite = u32(0), i32(0), i32(0)
    for i in range(len(words)):
        magnitude = u32(words[i] & mask)
        zeros, nonfinite = i32(zeros + i32(magnitude == 0)), i32(nonfinite + i32(magnitude >= infinity))
        magnitude = magnitude if magnitude < infinity else u32(0)
        largest = max(largest, magnitude)
        value = _value(magnitude, shr(u32(words[i]), top), mantissa)
        squares, total = squares + value * value, total + value
    return squares, total, _value(largest, u32(0), mantissa), int(zeros), int(nonfinite)
