"""Check sizes against the available memory, and keep memory-mapped reads out of the resident size."""

import ctypes
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from gradstore.errors import LimitError

ALWAYS_FITS_BYTES = 64 << 20

_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@contextmanager
def check_memory(size: int, what: str) -> Iterator[None]:
    """Raise LimitError if `size` bytes cannot fit in memory, or if an allocation in the block fails.

    A few stored bytes can declare a huge array, so check its size before allocating it.
    """
    if size > ALWAYS_FITS_BYTES and size > (most := memory_bytes()):
        raise LimitError(f"{what} decodes to {size} bytes, and this process can have {most}; ask for fewer tensors")
    try:
        yield
    except MemoryError:
        raise LimitError(f"{what} decodes to {size} bytes, and memory ran out; ask for fewer tensors") from None


def memory_bytes() -> int:
    """The smallest of the physical memory, the container's limit and the process's address-space limit."""
    limits = [sys.maxsize]
    if os.name == "posix":
        import resource

        limits += [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    for file in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(file.read_text()))
    return min(limit for limit in limits if limit > 0)


def unmap_file_pages(view: memoryview) -> None:
    """Drop a view of a shared file mapping from this process's resident size. The page cache keeps the data."""
    if sys.platform == "linux":
        address = np.frombuffer(view, np.uint8).ctypes.data
        _madvise(address - address % mmap.PAGESIZE, len(view) + address % mmap.PAGESIZE, mmap.MADV_DONTNEED)


if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
