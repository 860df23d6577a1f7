"""Overlap calls that wait for a network. They get threads of their own, or they would hold up the codecs' pool."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

AT_ONCE = 8


def overlapped(call: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map`, with several calls under way. The first error ends it, and the calls that have begun run out unheard."""
    pool = ThreadPoolExecutor(AT_ONCE, "gradstore-network")
    under_way: deque[Future[R]] = deque()
    try:
        for item in items:
            if len(under_way) == AT_ONCE:
                yield under_way.popleft().result()
            try:
                under_way.append(pool.submit(call, item))
            except RuntimeError:  # at exit, when a last push may still be wanted
                under_way.append(Future())
                under_way[-1].set_result(call(item))
        while under_way:
            yield under_way.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
