"""The raw bits of the predicted mode: a variable-width field for each value, packed into 32-bit words from bit 0 up.

A byte of `widths` holds the field's width, at most 23, in bits 0-4. If bit 5 (DEEP) is set, the value also has a
one-byte *depth* (see `predicted`). The depths are stored in a separate stream.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.containers import UniTuple
from numba.extending import intrinsic

from gradstore.codecs.streams import Reader, Writer
from gradstore.runtime.jit import kernel, shl, shr
from gradstore.values.dtypes import Array

DEEP = 32
_FIELD = 0xFFFFFF
_LANES = 8
_BLOCK = 512
_U32 = np.dtype("<u4")

u32, i32, u64 = np.uint32, np.int32, np.uint64


def write(body: Writer, widths: Array, raw: Array) -> None:
    """Both arrays are flat. Each word of `raw` holds a field in its low bits, and the depth in its top byte."""
    bits, depths = np.empty(len(raw) // 2 + 2, u64), np.empty(len(raw) + 1, np.uint8)
    count, deep = _write(widths, raw, bits, depths)
    body.stream(depths[:deep])
    body.array(bits.view(u32)[: -(-count // 32)])


def add(reader: Reader, widths: Array, precision: int, dead: int, out: Array) -> None:
    """Read the fields, and add `(field - (depth << precision)) << dead` to each word of `out`. Both arrays are flat."""
    deep, count = _totals(widths)
    depths = np.frombuffer(reader.stream(deep).tobytes() + bytes(_LANES), np.uint8)  # the kernel loads whole vectors
    _add(widths, reader.array(-(-count // 32), _U32), depths, precision, dead, out)


@kernel
def _write(widths: Array, raw: Array, bits: Array, depths: Array) -> tuple[int, int]:
    """Returns how many bits and depths were written. A vectorised loop first merges the fields in pairs."""
    pairs, lengths = np.empty(_BLOCK // 2, u64), np.empty(_BLOCK // 2, u64)
    pending = filled = at = deep = u64(0)
    for start in range(0, len(widths), _BLOCK):
        sizes, fields = widths[start : start + _BLOCK], raw[start : start + _BLOCK]
        count, used = len(sizes) // 2, np.uint8(0)
        for i in range(count):
            pairs[i] = u64(fields[2 * i] & _FIELD) | shl(u64(fields[2 * i + 1] & _FIELD), sizes[2 * i] & 31)
            lengths[i] = (sizes[2 * i] & 31) + (sizes[2 * i + 1] & 31)
        if len(sizes) & 1:
            pairs[count], lengths[count], count = fields[-1] & _FIELD, sizes[-1] & 31, count + 1
        for i in range(count):
            bits[at] = pending = pending | shl(pairs[i], filled)
            carry, filled = shr(shr(pairs[i], 1), filled ^ u64(63)), filled + lengths[i]
            pending = carry | pending & u64(shr(filled, 6) - u64(1))
            at, filled = at + shr(filled, 6), filled & u64(63)
        for i in range(len(sizes)):
            used = np.uint8(used | sizes[i])
        for i in range(len(sizes) if used & DEEP else 0):
            depths[deep] = shr(fields[i], 24)
            deep += u64(sizes[i] >> 5)
    bits[at] = pending
    return int(np.int64(at * u64(64) + filled)), int(np.int64(deep))


@kernel
def _totals(widths: Array) -> tuple[int, int]:
    deep = bits = i32(0)
    for i in range(len(widths)):
        deep, bits = i32(deep + (widths[i] >> 5)), i32(bits + (widths[i] & 31))
    return int(deep), int(bits)


@kernel
def _add(widths: Array, bits: Array, depths: Array, precision: int, dead: int, out: Array) -> None:
    """A step loads nine words of `bits`, so the last steps read a padded copy of its end."""
    first = at = deep = 0
    whole, end = len(widths) & -_LANES, max(len(bits) - _LANES - 1, 0)
    while first < whole and at < 32 * end:
        at, deep = _add_eight(widths, bits, depths, out, first, at, deep, precision, dead)
        first += _LANES
    tail, at = np.zeros(2 * _LANES + 2, u32), at - 32 * end
    for i in range(end, len(bits)):
        tail[i - end] = bits[i]
    for i in range(first, whole, _LANES):
        at, deep = _add_eight(widths, tail, depths, out, i, at, deep, precision, dead)
    for i in range(whole, len(widths)):
        width, has_depth = u64(widths[i] & 31), u64(widths[i] >> 5)
        window = u64(tail[at >> 5]) | shl(u64(tail[(at >> 5) + 1]), 32)
        low = shr(window, at & 31) & (shl(u64(1), width) - u64(1))
        out[i] += shl(low - shl(depths[deep] * has_depth, precision), dead)
        at, deep = at + int(np.int64(width)), deep + int(np.int64(has_depth))


@intrinsic  # type: ignore[untyped-decorator]
def _add_eight(
    _typing: Any, widths: Any, bits: Any, depths: Any, out: Any, i: Any, at: Any, deep: Any, precision: Any, dead: Any
) -> Any:
    """The last loop of `_add`, vectorised by hand for eight values, since LLVM cannot. Returns the new `at`, `deep`.

    Eight widths are loaded as the bytes of one integer, so multiplying by 0x01...01 gives their running sums, which are
    the fields' offsets. All eight fields lie within eight words, and each lane extracts its own field from them.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(signature.args[:4], arguments[:4], strict=True)
        widths, bits, depths, out = (cgutils.create_struct_proxy(kind)(context, builder, it).data for kind, it in pairs)
        i, at, deep, precision, dead = arguments[4:]
        byte, lane, long = ir.IntType(8), ir.IntType(32), ir.IntType(64)
        lanes, ones = ir.VectorType(lane, _LANES), 0x0101010101010101

        def pointer(array: Any, index: Any, item: Any) -> Any:
            return builder.bitcast(builder.gep(array, [index]), ir.VectorType(item, _LANES).as_pointer())

        def load(array: Any, index: Any, item: Any) -> Any:
            return builder.load(pointer(array, index, item), align=1)

        def widen_bytes(eight_bytes: Any) -> Any:
            return builder.zext(builder.bitcast(eight_bytes, ir.VectorType(byte, _LANES)), lanes)

        def broadcast(number: Any) -> Any:
            first = builder.insert_element(lanes(None), builder.trunc(number, lane), lane(0))
            return builder.shuffle_vector(first, first, lanes(None))

        def gather(vector: Any, indices: Any) -> Any:
            result = lanes(None)
            for k in map(lane, range(_LANES)):
                one = builder.extract_element(vector, builder.extract_element(indices, k))
                result = builder.insert_element(result, one, k)
            return result

        def starts_and_total(counts: Any) -> tuple[Any, Any]:
            ends = builder.mul(counts, long(ones))
            return widen_bytes(builder.shl(ends, long(8))), builder.lshr(ends, long(56))

        both = builder.bitcast(load(widths, i, byte), long)
        width, has_depth = builder.and_(both, long(31 * ones)), builder.and_(builder.lshr(both, long(5)), long(ones))
        (starts, bit_count), (indices, depth_count) = starts_and_total(width), starts_and_total(has_depth)

        starts, window = builder.add(starts, broadcast(builder.and_(at, long(31)))), builder.lshr(at, long(5))
        words, offsets = builder.lshr(starts, lanes(5)), builder.and_(starts, lanes(31))
        low, high = (gather(load(bits, builder.add(window, long(k)), lane), words) for k in range(2))
        high = builder.shl(builder.shl(high, lanes(1)), builder.xor(offsets, lanes(31)))
        mask = builder.not_(builder.shl(lanes(-1), widen_bytes(width)))
        value = builder.and_(builder.or_(builder.lshr(low, offsets), high), mask)
        depth = builder.and_(
            gather(builder.zext(load(depths, deep, byte), lanes), indices), builder.neg(widen_bytes(has_depth))
        )
        value = builder.shl(builder.sub(value, builder.shl(depth, broadcast(precision))), broadcast(dead))

        word = context.get_value_type(signature.args[3].dtype)
        value = builder.add(load(out, i, word), builder.trunc(value, ir.VectorType(word, _LANES)))
        builder.store(value, pointer(out, i, word), align=1)
        moved = builder.add(at, bit_count), builder.add(deep, depth_count)
        return context.make_tuple(builder, signature.return_type, moved)

    return UniTuple(types.int64, 2)(widths, bits, depths, out, *[types.int64] * 5), generate
