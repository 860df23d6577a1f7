"""Overlap calls that wait for a network. They get threads of their own, or they would hold up the codecs' pool."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

AT_ONCE = 8


def overlapped(call: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map`, with several calls under way. The first error ends it, and the calls that have begun run out unheard."""
    under_way: deque[Future[R]] = deque()
    for item in items:
        if len(under_way) == AT_ONCE:
            yield under_way.popleft().result()
        under_way.append(_started(partial(call, item)))
    while under_way:
        yield under_way.popleft().result()


def interruptibly(call: Callable[[], R]) -> R:
    """For a call into a library that does not heed Ctrl-C."""
    return _started(call).result() if threading.current_thread() is threading.main_thread() else call()


def _started(call: Callable[[], R]) -> Future[R]:
    """On a daemon thread, since the process would otherwise not end before a silent server's time is up."""
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name="gradstore-network", daemon=True).start()
    except RuntimeError:  # at exit, when a last push may still be wanted
        run()
    return future
