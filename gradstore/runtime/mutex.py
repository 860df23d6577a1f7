"""Locks that a Ctrl-C cannot leave held, whenever it comes. Use them in `with` blocks.

Python looks for a signal as a function begins and as a built-in one returns. So `__exit__` must be built in, which
that of `threading.Condition` is not, and nothing may look for one between `acquire` and the block.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any

_BuiltIn: Any = type(threading.RLock())


class Mutex(_BuiltIn):  # type: ignore[misc]
    """The thread that holds it may take it again."""

    if sys.version_info[:2] == (3, 14):  # the one version that looks for a signal after a built-in `__enter__`

        def __enter__(self) -> bool:
            depth = self._recursion_count()
            try:
                return self.acquire()
            except BaseException:
                if self._recursion_count() > depth:
                    self.release()
                raise


class Monitor(Mutex):
    """A mutex whose holder can wait for another thread to change what it guards. Hold it once, not twice."""

    def __init__(self) -> None:
        self._waiters: list[threading.Lock] = []

    def wait_for(self, is_ready: Callable[[], object]) -> None:
        while not is_ready():
            waiter, held = threading.Lock(), (1, threading.get_ident())
            waiter.acquire()
            self._waiters.append(waiter)
            try:
                self.release()
                waiter.acquire()
            finally:
                self._acquire_restore(held)  # unlike `acquire`, it does not give up for a signal

    def notify_all(self) -> None:
        while self._waiters:
            waiter = self._waiters[-1]
            del self._waiters[-1]  # not `pop`: a signal after that call would leave the waiter asleep for ever
            waiter.release()
