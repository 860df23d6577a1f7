"""Triton code that maps a work item to its tensor, so that one kernel launch can cover many tensors.

A launch gets the tensors as a table of addresses. Work items are numbered consecutively across all tensors, and
`starts` holds the number of each tensor's first item, followed by the total.
"""

import triton
import triton.language as tl


@triton.jit
def find_tensor(item: tl.tensor, starts: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The index of the tensor that each item belongs to, by binary search among `count` tensors."""
    found, candidates = item * 0, count
    while candidates > 1:
        half = candidates // 2
        found = tl.where(tl.load(starts + found + half) <= item, found + half, found)
        candidates -= half
    return found


@triton.jit
def gather_bytes(addresses: tl.tensor, offsets: tl.tensor, samples: tl.tensor, width: tl.constexpr) -> None:
    """Copy `width` bytes from each tensor. Each tensor has one row of byte offsets in `offsets`."""
    row = tl.program_id(0) * width + tl.arange(0, width)
    data = tl.load(addresses + tl.program_id(0)).to(tl.pointer_type(tl.uint8))
    tl.store(samples + row, tl.load(data + tl.load(offsets + row)))
