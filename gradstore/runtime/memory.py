"""Deal with the kernel's pages: fresh arrays on huge ones, and letting go of mapped ones.

Touching fresh 4 KiB pages costs more than decoding into them. Huge pages are ten times cheaper, but most
tensors are smaller than one, so the arrays of one result share arenas. An array that is freed while its
neighbours live gives its pages back when the next result is made. An arena that is wholly free is kept as a spare,
whose pages the kernel may take at any time: in a virtual machine, fresh huge pages can cost as much as decoding too.
"""

import ctypes
import mmap
import sys
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
import numpy.typing as npt

HUGE_PAGE_BYTES = 2 << 20
ARENA_BYTES = 32 << 20
MIN_SHARED_BYTES = 32 << 10
SPARE_BYTES = 256 << 20
MADV_FREE = 8  # conda's Python has no name for it

_LINUX = sys.platform == "linux"
_freed: deque[tuple["weakref.ref[_Arena]", int, int]] = deque(maxlen=1 << 16)
_spare: deque[mmap.mmap] = deque()


class Allocator:
    """Makes the arrays of one result, which together take about `total_bytes`. For one thread at a time."""

    def __init__(self, total_bytes: int) -> None:
        _release_freed()
        self._shares = _LINUX and total_bytes >= HUGE_PAGE_BYTES
        self._bytes_left = total_bytes
        self._arena: _Arena | None = None

    def empty(self, shape: tuple[int, int], dtype: np.dtype[Any]) -> npt.NDArray[Any]:
        size = shape[0] * shape[1] * dtype.itemsize
        if self._shares and size >= MIN_SHARED_BYTES:
            span = size + -size % mmap.PAGESIZE
            if not self._arena or self._arena.room < span:
                rest = self._bytes_left * 9 // 8  # each array begins on a new page
                self._arena = _Arena.create(max(span, min(rest, ARENA_BYTES)))
            self._bytes_left -= size
            if self._arena:
                return np.asarray(_Lease(self._arena, shape, dtype, span))
        return np.empty(shape, dtype)


class _Arena:
    """A mapping that is dealt out from its first huge page on, and kept as a spare once nobody uses it."""

    def __init__(self, mapping: mmap.mmap) -> None:
        self.mapping = mapping
        self.address = _address_of(mapping)
        self.at = -self.address % HUGE_PAGE_BYTES
        # Not `__del__`: weak references still resolve during that, and one could trim a mapping that is in use again.
        self.recycle = weakref.finalize(self, _keep, mapping)
        self.recycle.atexit = False

    @staticmethod
    def create(size: int) -> "_Arena | None":
        length = size + -size % HUGE_PAGE_BYTES + HUGE_PAGE_BYTES
        for mapping in sorted(_spare.copy(), key=len):
            if length <= len(mapping) <= 2 * length:  # or a small result could pin a large arena
                with suppress(ValueError):  # another thread came first
                    _spare.remove(mapping)
                    return _Arena(mapping)
        _trim_spares(2 * ARENA_BYTES)  # they are of other sizes than are wanted now
        with suppress(OSError):  # no huge pages, or no more mappings
            mapping = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)
            mapping.madvise(mmap.MADV_HUGEPAGE)
            return _Arena(mapping)
        return None

    @property
    def room(self) -> int:
        return len(self.mapping) - self.at


class _Lease:
    """Owns one array's part of an arena. NumPy keeps it for as long as any view of that array lives."""

    def __init__(self, arena: _Arena, shape: tuple[int, int], dtype: np.dtype[Any], span: int) -> None:
        self._arena = arena
        self._give_back, self._part = _freed.append, (weakref.ref(arena), arena.at, span)
        data = arena.address + arena.at, False
        self.__array_interface__ = {"version": 3, "typestr": dtype.str, "shape": shape, "data": data}
        arena.at += span

    def __del__(self) -> None:
        self._give_back(self._part)  # not at once: most often the whole arena goes next, which is far cheaper


def _keep(mapping: mmap.mmap) -> None:
    """The collector may call this at any moment, so the spares are guarded by no lock."""
    if len(mapping) <= SPARE_BYTES:
        with suppress(OSError):
            mapping.madvise(MADV_FREE)
            _spare.append(mapping)
            _trim_spares(SPARE_BYTES)


def _trim_spares(most: int) -> None:
    with suppress(IndexError):
        while sum(map(len, _spare.copy())) > most:
            _spare.popleft()


def _release_freed() -> None:
    with suppress(IndexError):
        while True:
            reference, offset, span = _freed.popleft()
            if arena := reference():
                arena.recycle.detach()
                with suppress(OSError):
                    arena.mapping.madvise(mmap.MADV_NOHUGEPAGE)  # or the kernel would fill the hole again
                    arena.mapping.madvise(mmap.MADV_DONTNEED, offset, span)


def unmap_file_pages(view: Any) -> None:
    """Drop a view of a shared file mapping from this process's resident size. The page cache keeps the data."""
    if _LINUX:
        address = _address_of(view)
        _madvise(address - address % mmap.PAGESIZE, len(view) + address % mmap.PAGESIZE, mmap.MADV_DONTNEED)


def _address_of(buffer: Any) -> int:
    return np.frombuffer(buffer, np.uint8).ctypes.data


if _LINUX:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    # Until it has once freed a large block, glibc returns a tile's temporaries to the kernel after every
    # tile, which doubles the time to encode one.
    np.empty(16 << 20, np.uint8)
