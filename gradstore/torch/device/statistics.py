"""The statistics of many tensors at once, as Triton kernels. All sums are float64, and in a fixed order.

`measure_parts` runs one program for each part of PART_ELEMENTS elements, and `combine_parts` one for each tensor. Both
write rows of five float64: norm, mean, largest magnitude, zero count and non-finite count. As on the host, the first
three cover only the finite values, and the mean of a complex tensor is that of its real parts.
"""

import triton
import triton.language as tl

from gradstore.torch.device.addressing import find_tensor

PART_ELEMENTS = tl.constexpr(1 << 15)
LANES = tl.constexpr(1024)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _load_numbers(data: tl.tensor, index: tl.tensor, mask: tl.tensor, byte_values: tl.tensor) -> tl.tensor:
    """Load as float64. A one-byte dtype is looked up in a table of its 256 values, which covers every float8 kind."""
    if data.dtype.element_ty == tl.uint8:
        numbers = tl.load(byte_values + tl.load(data + index, mask, other=0).to(tl.int32), mask, other=0)
    elif data.dtype.element_ty == tl.bfloat16:
        bits = tl.load(data.to(tl.pointer_type(tl.uint16)) + index, mask, other=0)
        numbers = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        numbers = tl.load(data + index, mask, other=0)
    return numbers.to(tl.float64)


@triton.jit
def _load_elements(
    data: tl.tensor, index: tl.tensor, size: tl.tensor, byte_values: tl.tensor, is_complex: tl.constexpr
) -> tl.tuple:
    """The real parts and the magnitudes, both 0 for a non-finite element, and a mask of those elements."""
    real = _load_numbers(data, index * (1 + is_complex), index < size, byte_values)
    magnitude = tl.abs(real)
    is_finite = magnitude < INFINITY
    if is_complex:
        other = tl.abs(_load_numbers(data, index * 2 + 1, index < size, byte_values))
        is_finite &= other < INFINITY
        larger = tl.maximum(magnitude, other)
        ratio = tl.minimum(magnitude, other) / _divisor(larger)
        magnitude = larger * tl.sqrt(1 + ratio * ratio)
    return tl.where(is_finite, real, 0), tl.where(is_finite, magnitude, 0), ~is_finite


@triton.jit
def _divisor(value: tl.tensor) -> tl.tensor:
    return tl.where(value > 0, value, 1)


@triton.jit
def _store_row(rows: tl.tensor, fields: tl.tuple) -> None:
    for i in tl.static_range(5):
        tl.store(rows + tl.program_id(0).to(tl.int64) * 5 + i, fields[i].to(tl.float64))


@triton.jit(do_not_specialize=["count"])
def measure_parts(
    addresses: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    count: tl.tensor,
    byte_values: tl.tensor,
    parts: tl.tensor,
    number_type: tl.constexpr,
    is_complex: tl.constexpr,
) -> None:
    """All tensors have one dtype. A part's mean is its sum divided by the whole tensor's length, to avoid overflow."""
    tensor = find_tensor(tl.program_id(0), starts, count)
    length, first = tl.load(lengths + tensor), (tl.program_id(0) - tl.load(starts + tensor)) * PART_ELEMENTS
    data = tl.load(addresses + tensor).to(tl.pointer_type(number_type)) + first * (1 + is_complex)
    size = tl.minimum(length - first, PART_ELEMENTS).to(tl.int32)

    largest, scale = tl.zeros((LANES,), tl.float64), tl.full((), 1, tl.float64)
    if number_type == tl.float64:  # only float64 squares can overflow or underflow, so only float64 is scaled
        at = 0
        while at < size:
            largest = tl.maximum(
                largest, _load_elements(data, at + tl.arange(0, LANES), size, byte_values, is_complex)[1]
            )
            at += LANES
        scale = _divisor(tl.max(largest))

    squares, total = tl.zeros_like(largest), tl.zeros_like(largest)
    nonzero, nonfinite = tl.zeros((LANES,), tl.int32), tl.zeros((LANES,), tl.int32)
    at = 0
    while at < size:
        real, magnitude, is_nonfinite = _load_elements(data, at + tl.arange(0, LANES), size, byte_values, is_complex)
        largest = tl.where(magnitude > largest, magnitude, largest)
        nonzero += (magnitude > 0).to(tl.int32)
        nonfinite += is_nonfinite.to(tl.int32)
        if number_type == tl.float64:
            real, magnitude = real / scale, magnitude / scale
        squares += magnitude * magnitude
        total += real
        at += LANES
    norm, mean, bad = tl.sqrt(tl.sum(squares)) * scale, tl.sum(total) / length.to(tl.float64) * scale, tl.sum(nonfinite)
    _store_row(parts, (norm, mean, tl.max(largest), size - tl.sum(nonzero) - bad, bad))


@triton.jit
def combine_parts(lengths: tl.tensor, starts: tl.tensor, parts: tl.tensor, out: tl.tensor) -> None:
    first, end = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    zero = tl.zeros((LANES,), tl.float64)
    largest, squares, mean, zeros, nonfinite = zero, zero, zero, zero, zero
    at = first
    while at < end:
        part = at + tl.arange(0, LANES)
        largest = tl.maximum(largest, tl.load(parts + part * 5 + 2, part < end, other=0))
        at += LANES
    scale = _divisor(tl.max(largest))
    at = first
    while at < end:
        part = at + tl.arange(0, LANES)
        norm = tl.load(parts + part * 5, part < end, other=0) / scale
        squares += norm * norm
        mean += tl.load(parts + part * 5 + 1, part < end, other=0)
        zeros += tl.load(parts + part * 5 + 3, part < end, other=0)
        nonfinite += tl.load(parts + part * 5 + 4, part < end, other=0)
        at += LANES
    length, bad = tl.load(lengths + tl.program_id(0)).to(tl.float64), tl.sum(nonfinite)
    finite_mean = tl.sum(mean) * (length / _divisor(length - bad))
    _store_row(out, (tl.sqrt(tl.sum(squares)) * scale, finite_mean, tl.max(largest), tl.sum(zeros), bad))
