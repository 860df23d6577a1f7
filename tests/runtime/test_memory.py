import ctypes
import sys
import weakref
from collections import deque

import numpy as np
import pytest

from gradstore.runtime import memory
from gradstore.runtime.memory import Allocator

SIZE = 1 << 20


def fresh_buffers(sizes):
    allocator = Allocator(sum(sizes))
    return [allocator.empty((1, size), np.dtype(np.uint8)) for size in sizes]


def test_a_view_keeps_its_bytes_whatever_happens_to_its_neighbours():
    kept = []
    for round_ in range(12):
        buffers = list(fresh_buffers([SIZE + 5, 10, 0, SIZE, 40 * SIZE, SIZE]))
        for buffer in buffers:
            buffer[:] = round_ + 1
        if round_ % 3 == 0:
            kept.append((round_ + 1, np.ndarray((512, 512), np.uint32, buffers[3]).T[::2]))
    assert all((view == value * 0x01010101).all() for value, view in kept)


@pytest.mark.skipif(sys.platform != "linux", reason="arrays share mappings only on Linux")
def test_keeping_one_array_does_not_keep_its_neighbours_pages():
    kept, dropped, _ = fresh_buffers([SIZE] * 3)
    kept[:] = dropped[:] = 7
    address = dropped.ctypes.data
    del dropped
    Allocator(0)
    assert ctypes.string_at(address, SIZE) == bytes(SIZE)  # given back, so the kernel supplies zeros
    assert (kept == 7).all()


@pytest.mark.skipif(sys.platform != "linux", reason="arrays share mappings only on Linux")
def test_an_arena_is_out_of_reach_of_trimming_before_it_is_used_again(monkeypatch):
    reachable = []
    monkeypatch.setattr(memory, "_keep", lambda mapping: reachable.append(watched()))
    buffers = fresh_buffers([SIZE] * 3)
    watched = weakref.ref(buffers[0].base._arena)
    del buffers
    assert reachable == [None]


@pytest.mark.skipif(sys.platform != "linux", reason="arrays share mappings only on Linux")
def test_spare_arenas_serve_results_of_like_size_and_are_bounded(monkeypatch):
    def mappings(*sizes):
        return {buffer.base._arena.mapping for buffer in fresh_buffers(sizes)}

    monkeypatch.setattr(memory, "_spare", deque())
    first = mappings(80 * SIZE, *[8 * SIZE] * 8)
    assert mappings(80 * SIZE, *[8 * SIZE] * 8) == first
    assert not mappings(2 * SIZE) & first
    assert sum(map(len, memory._spare)) < 70 * SIZE
    mappings(*[30 * SIZE] * 20)
    assert 200 * SIZE < sum(map(len, memory._spare)) <= memory.SPARE_BYTES
