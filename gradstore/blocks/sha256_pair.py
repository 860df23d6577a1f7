"""SHA-256 of two blocks at once, with x86's SHA instructions.

Hashing is the largest cost of a get. One stream leaves the SHA unit idle half of the time, waiting for its own
last round; a second stream fills those gaps, which no library offers. This only ever confirms a block: CIDs
are made, and blocks refused, by hashlib.
"""

import math
import struct
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from gradstore.runtime.jit import kernel
from gradstore.values.dtypes import Array

AVAILABLE = "+sha" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")

# FIPS 180-4: the constants are the first 32 bits of the fractions of the primes' cube and square roots.
_PRIMES = [n for n in range(2, 312) if all(n % d for d in range(2, n))]
_ROUND_CONSTANTS = [int(math.cbrt(prime) % 1 * 2**32) for prime in _PRIMES]
_REGISTER_ORDER = (5, 4, 1, 0, 7, 6, 3, 2)  # the instructions hold the state as FEBA and HGDC
_INITIAL = np.array([math.isqrt(_PRIMES[n] << 64) % 2**32 for n in _REGISTER_ORDER], np.uint32)


def sha256_pair(first: memoryview, second: memoryview) -> tuple[bytes, bytes]:
    """The digests of both. Call it only where `AVAILABLE` holds."""
    digests = np.empty((2, 8), np.uint32)
    a, a_end, b, b_end = (np.frombuffer(x, np.uint8) for x in (first, _padded_end(first), second, _padded_end(second)))
    _hash(a, a_end, b, b_end, np.empty(16, np.uint32), digests)
    both = digests.byteswap().tobytes()
    return both[:32], both[32:]


def _padded_end(data: memoryview) -> bytes:
    return b"".join([data[len(data) & -64 :], b"\x80", bytes((55 - len(data)) % 64), struct.pack(">Q", 8 * len(data))])


def _generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
    """One 64-byte block of each stream, with their rounds interleaved."""
    vector = ir.VectorType(ir.IntType(32), 4)

    def call(name: str, *operands: Any) -> Any:
        kind = ir.FunctionType(vector, [vector] * len(operands))
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), operands)

    def place(address: Any, index: int) -> Any:
        return builder.gep(builder.inttoptr(address, vector.as_pointer()), [ir.IntType(32)(index)])

    before = [builder.load(place(arguments[0], index), align=4) for index in range(4)]
    states = [before[:2], before[2:]]
    schedules: list[list[Any]] = [[], []]
    for group in range(16):
        for address, state, w in zip(arguments[1:], states, schedules, strict=True):
            if group < 4:
                w.append(call("bswap.v4i32", builder.load(place(address, group), align=1)))
            else:
                seventh_last = builder.shuffle_vector(w[-2], w[-1], vector([1, 2, 3, 4]))
                w.append(call("x86.sha256msg2", builder.add(call("x86.sha256msg1", w[-4], w[-3]), seventh_last), w[-1]))
            low = builder.add(w[-1], vector(_ROUND_CONSTANTS[4 * group : 4 * group + 4]))
            high = builder.shuffle_vector(low, low, vector([2, 3, 2, 3]))
            state[1] = call("x86.sha256rnds2", state[1], state[0], low)
            state[0] = call("x86.sha256rnds2", state[0], state[1], high)
    for index, register in enumerate(states[0] + states[1]):
        builder.store(builder.add(register, before[index]), place(arguments[0], index), align=4)


_compress = intrinsic(lambda _typing, states, first, second: (numba.void(*[numba.intp] * 3), _generate))


@kernel
def _hash(first: Array, first_end: Array, second: Array, second_end: Array, states: Array, digests: Array) -> None:
    """A stream that has ended goes on hashing its last block, into a state that is no longer read."""
    for register in range(16):
        states[register] = _INITIAL[register % 8]
    whole = len(first) & -64, len(second) & -64
    last = whole[0] + len(first_end) - 64, whole[1] + len(second_end) - 64
    for at in range(0, max(last) + 64, 64):
        a = np.intp(first.ctypes.data if at < whole[0] else first_end.ctypes.data) + min(at, last[0])
        b = np.intp(second.ctypes.data if at < whole[1] else second_end.ctypes.data) + min(at, last[1])
        _compress(np.intp(states.ctypes.data), a - whole[0] * (at >= whole[0]), b - whole[1] * (at >= whole[1]))
        for stream in range(2):
            if at == last[stream]:
                for register in range(8):
                    digests[stream, _REGISTER_ORDER[register]] = states[8 * stream + register]
