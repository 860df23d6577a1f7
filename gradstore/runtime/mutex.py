"""Locks that a Ctrl-C cannot leave held, whenever it comes. Use them in `with` blocks.

Python runs signal handlers when a Python function begins and when a built-in call returns, but never inside a built-in
loop. So `__exit__` must be a built-in, which rules out `threading.Condition`.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

RECHECK_SECONDS = 1.0

_RLock: Any = type(threading.RLock())


class Mutex(_RLock):  # type: ignore[misc]
    """A reentrant lock."""

    if sys.version_info[:2] == (3, 14):  # only this version runs signal handlers between `__enter__` and the block

        def __enter__(self) -> bool:
            acquired: list[bool] = []
            try:
                acquired.extend(map(Mutex.acquire, [self]))  # a built-in loop, so the list is always right
                return True
            except BaseException:
                if acquired:
                    self.release()
                raise

    def is_held_by_this_thread(self) -> bool:
        try:
            threading.Condition(self).notify(0)
        except RuntimeError:
            return False
        return True


class Monitor(Mutex):
    """A mutex on which threads can wait until the state that it guards has changed."""

    def __init__(self) -> None:
        self._waiters: list[SimpleQueue[None]] = []

    def wait_until(self, is_ready: Callable[[], object]) -> None:
        """Call this without holding the lock, which it takes for each call of `is_ready`."""
        while True:
            with self:
                if is_ready():
                    return
                waiter: SimpleQueue[None] = SimpleQueue()
                self._waiters.append(waiter)
            with suppress(Empty):
                waiter.get(timeout=RECHECK_SECONDS)  # a Ctrl-C can keep the main thread from notifying

    def notify_all(self) -> None:
        """Call this while holding the lock."""
        for waiter in self._waiters:
            waiter.put(None)
        self._waiters.clear()
