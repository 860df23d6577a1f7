"""Bit-pack numbers of a fixed width in an interleaved layout that compiles to vector instructions.

With words of W bits, n numbers are split over L = ceil(n / W) lanes. Number `j * L + i` is the j-th number of lane i,
and starts at bit `j * width` of that lane. Word k of lane i is `packed[k * L + i]`.
"""

from gradstore.runtime.jit import helper, kernel, shl, shr
from gradstore.values.dtypes import Array


def packed_length(count: int, width: int, word_bits: int) -> int:
    return -(-count // word_bits) * width


@kernel
def pack(numbers: Array, width: int, packed: Array) -> None:
    """Each number must be below 2**width."""
    word_bits = 8 * numbers.itemsize
    lanes = -(-len(numbers) // word_bits)
    for j in range(word_bits if width else 0):
        k, bit = divmod(j * width, word_bits)
        strip, low = numbers[j * lanes : (j + 1) * lanes], packed[k * lanes :]
        if bit:
            for i in range(len(strip)):
                low[i] |= shl(strip[i], bit)
        else:
            low[len(strip) : lanes] = 0
            for i in range(len(strip)):
                low[i] = strip[i]
        if bit + width > word_bits:
            high = packed[(k + 1) * lanes :]
            high[len(strip) : lanes] = 0
            for i in range(len(strip)):
                high[i] = shr(strip[i], word_bits - bit)


@helper
def unpack(packed: Array, width: int, numbers: Array) -> None:
    word, word_bits = numbers.dtype.type, 8 * numbers.itemsize
    lanes = -(-len(numbers) // word_bits)
    mask = word((1 << width) - 1)
    for j in range(word_bits):
        k, bit = divmod(j * width, word_bits)
        strip, low = numbers[j * lanes : (j + 1) * lanes], packed[k * lanes :]
        if bit + width > word_bits:
            high = packed[(k + 1) * lanes :]
            for i in range(len(strip)):
                strip[i] = (shr(low[i], bit) | shl(high[i], word_bits - bit)) & mask
        elif not width:
            for i in range(len(strip)):
                strip[i] = 0
        else:
            for i in range(len(strip)):
                strip[i] = shr(low[i], bit) & mask
