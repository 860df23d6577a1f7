"""Spread one pass over a large tensor across the threads of the put or get that is running."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np

from gradstore.runtime import workers
from gradstore.runtime.floats import ieee_floats

T = TypeVar("T")

PIECE_VALUES = 1 << 20


def in_pieces(work: Callable[[slice], T], size: int, unit: int = 1) -> list[T]:
    """Call `work` with consecutive slices of `range(size)`, each of which starts at a multiple of `unit`.

    The slices do not depend on the number of threads, so neither does a sum over their results.
    """
    step = -(-PIECE_VALUES // unit) * unit
    if size <= step:
        return [work(slice(0, size))]
    results: dict[int, T] = {}

    def run_piece(start: int) -> None:
        with ieee_floats(), np.errstate(all="ignore"):  # both are settings of one thread
            results[start] = work(slice(start, min(start + step, size)))

    starts = range(0, size, step)
    workers.run((workers.Job(step, partial(run_piece, start)) for start in starts), workers.threads_of_this_run())
    return [results[start] for start in starts]
