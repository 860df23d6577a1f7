"""A matrix product that runs in the calling thread alone.

BLAS starts threads of its own, which compete with our workers, and that can be turned off only for the whole process.
This kernel reaches most of one core's peak speed by keeping a block of the result in vector registers.

It multiplies float32 or float64 matrices, or int16 matrices that `paired` has packed into int32.
"""

from typing import Any

import numpy as np
import numpy.typing as npt
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from gradstore.runtime.jit import kernel, shl

Array = npt.NDArray[Any]

ROWS = 6  # with two vectors a row, twelve sums and three operands fill AVX2's sixteen registers
VECTOR_BYTES = 32
DEPTH = 256  # a panel of this many rows stays in the L1 cache
STRIP = 16 * ROWS  # this many rows of the left matrix stay in the L2 cache


def panels(matrix: Array) -> Array:
    """Prepare the right matrix for `multiply`: cut it into panels two vectors wide, and pad the last with zeros."""
    width = 2 * VECTOR_BYTES // matrix.itemsize
    packed = np.empty((-(-matrix.shape[1] // width), len(matrix), width), matrix.dtype)
    _pack(*_without_copy(matrix), packed)
    return packed


def paired(matrix: Array) -> Array:
    """Pack each two rows of int16 values into one int32 row, the first row in the low 16 bits.

    Apply it to the right matrix and to the transpose of the left one. The product is exact wherever it fits int32.
    """
    pairs = np.empty((-(-len(matrix) // 2), matrix.shape[1]), np.int32)
    _pair(np.ascontiguousarray(matrix, np.int32), pairs)
    return pairs


def multiply(left: Array, right: Array, add: Array | None = None) -> Array:
    """The product of `left` and the matrix whose `panels` are `right`. The result includes the padding columns.

    `add` is an earlier result of the same shape and of any precision, which is added to the product.
    """
    count, depth, width = right.shape
    if left.shape[1] != depth or left.dtype != right.dtype:
        raise ValueError(f"cannot multiply {left.dtype}{left.shape} by {depth} rows of {right.dtype}")
    out = np.empty((len(left) + -len(left) % ROWS, count * width), left.dtype)
    if add is not None:
        out[: len(left)], out[len(left) :] = add[:, : count * width], 0
    _multiply(*_without_copy(left), right, out, add is not None)
    return out[: len(left)]


def product(left: Array, right: Array) -> Array:
    return multiply(left, panels(right))[:, : right.shape[1]]


def _without_copy(matrix: Array) -> tuple[Array, bool]:
    """`matrix` or its transpose in C order, whichever needs no copy, and whether it is the transpose."""
    is_transposed = matrix.strides[0] < matrix.strides[1]
    return np.ascontiguousarray(matrix.T if is_transposed else matrix), is_transposed


@kernel
def _pair(matrix: Array, pairs: Array) -> None:
    for k in range(len(pairs)):
        has_second = 2 * k + 1 < len(matrix)
        first, second, target = matrix[2 * k], matrix[2 * k + has_second], pairs[k]
        for j in range(len(target)):
            target[j] = np.uint16(first[j]) | shl(second[j] if has_second else np.int32(0), 16)


@kernel
def _pack(matrix: Array, is_transposed: bool, packed: Array) -> None:
    width = 2 * VECTOR_BYTES // matrix.itemsize
    packed[-1] = 0
    if is_transposed:
        for j in range(len(matrix)):
            target, lane = packed[j // width], np.uint64(j % width)
            for k in range(matrix.shape[1]):
                target[k, lane] = matrix[j, k]
    else:
        for k in range(len(matrix)):
            for panel in range(len(packed)):
                source = matrix[k, panel * width : (panel + 1) * width]
                for j in range(len(source)):
                    packed[panel, k, j] = source[j]


@kernel
def _multiply(left: Array, is_transposed: bool, right: Array, out: Array, adds: bool) -> None:
    size, (count, total_depth, width) = out.itemsize, right.shape
    strip = np.zeros((DEPTH, STRIP) if is_transposed else (STRIP, DEPTH), left.dtype)
    down, along = (1, STRIP) if is_transposed else (DEPTH, 1)
    for start in range(0, total_depth, DEPTH):
        depth = min(DEPTH, total_depth - start)
        for top in range(0, len(out), STRIP):
            first, second, length = (start, top, STRIP) if is_transposed else (top, start, DEPTH)
            for i in range(min(len(strip), len(left) - first)):
                source, target = left[first + i, second : second + length], strip[i]
                for k in range(len(source)):
                    target[k] = source[k]
            for panel in range(count):
                b = right.ctypes.data + (panel * total_depth + start) * width * size
                for i in range(0, min(STRIP, len(out) - top), ROWS):
                    a, c = (
                        strip.ctypes.data + i * down * size,
                        out.ctypes.data + ((top + i) * count + panel) * width * size,
                    )
                    _block(a, down, along, b, c, count * width, depth, adds or start > 0, strip[0, 0])


@intrinsic  # type: ignore[untyped-decorator]
def _block(
    _typing: Any, left: Any, down: Any, along: Any, right: Any, out: Any, stride: Any, depth: Any, add: Any, like: Any
) -> Any:
    """Multiply ROWS rows by one panel. `left`, `right` and `out` are addresses of elements of the type of `like`."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        scalar, size = context.get_value_type(like), like.bitwidth // 8
        lanes = VECTOR_BYTES // size
        vector, index = ir.VectorType(scalar, lanes), ir.IntType(64)
        left, right, out = (builder.inttoptr(arguments[at], scalar.as_pointer()) for at in (0, 3, 4))
        _, down, along, _, _, stride, depth, add, _ = arguments
        multiply_add = _add_pairs if isinstance(like, types.Integer) else _add_floats

        def at(base: Any, row: Any, row_length: Any, column: Any) -> Any:
            return builder.gep(base, [builder.add(builder.mul(row, row_length), column)])

        def vector_at(base: Any, row: Any, row_length: Any, half: int) -> Any:
            return builder.bitcast(at(base, row, row_length, index(half * lanes)), vector.as_pointer())

        sums = {(i, half): cgutils.alloca_once_value(builder, vector(None)) for i in range(ROWS) for half in range(2)}
        with builder.if_then(add):
            for (i, half), total in sums.items():
                builder.store(builder.load(vector_at(out, index(i), stride, half), align=size), total)
        with cgutils.for_range(builder, depth) as loop:
            b = [builder.load(vector_at(right, loop.index, index(2 * lanes), half), align=size) for half in range(2)]
            for i in range(ROWS):
                one = builder.insert_element(
                    vector(None), builder.load(at(left, index(i), down, builder.mul(loop.index, along))), index(0)
                )
                a = builder.shuffle_vector(one, one, ir.VectorType(ir.IntType(32), lanes)(None))
                for half in range(2):
                    builder.store(multiply_add(builder, a, b[half], builder.load(sums[i, half])), sums[i, half])
        for (i, half), total in sums.items():
            builder.store(builder.load(total), vector_at(out, index(i), stride, half), align=size)

    return types.void(*[types.intp] * 7, types.boolean, like), generate


def _add_floats(builder: Any, a: Any, b: Any, total: Any) -> Any:
    name = f"llvm.fmuladd.v{a.type.count}f{8 * VECTOR_BYTES // a.type.count}"
    fused = cgutils.get_or_insert_function(builder.module, ir.FunctionType(a.type, [a.type] * 3), name)
    return builder.call(fused, [a, b, total])


def _add_pairs(builder: Any, a: Any, b: Any, total: Any) -> Any:
    """Multiply the two int16 halves of each lane and add both products. LLVM turns this into x86's `pmaddwd`."""
    count = 2 * a.type.count
    halves, wide = ir.VectorType(ir.IntType(16), count), ir.VectorType(ir.IntType(32), count)
    products = builder.mul(*(builder.sext(builder.bitcast(each, halves), wide) for each in (a, b)))
    even, odd = (builder.shuffle_vector(products, products, a.type(list(range(k, count, 2)))) for k in range(2))
    return builder.add(total, builder.add(even, odd))
