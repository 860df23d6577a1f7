"""Make `fork` safe by letting it happen only between operations.

A forked child has one thread. A lock that another thread held (ours, numba's, an import's) would stay
locked in it for ever, and an LMDB environment must not cross a fork at all. So every operation runs
inside `with no_fork():`, and a fork waits until none is in flight.
"""

import logging  # noqa: F401  (its fork hook takes a lock that numba needs, and must run after ours)
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any
from weakref import WeakSet

from gradstore.runtime.mutex import Mutex


class SharedLock:
    """Many threads may hold it, again and again, in `with lock():`; or one alone, in `with lock.seize():`.

    Each thread holds a lock of its own, which unlike a count in Python survives a Ctrl-C at any moment.
    """

    def __init__(self) -> None:
        self._thread = threading.local()
        self._gate = Mutex()  # held while seizing, and guards `_all`
        self._all: WeakSet[Any] = WeakSet()
        self._wanted = False

    def __call__(self) -> AbstractContextManager[bool]:
        own: Any = getattr(self._thread, "lock", None)
        if own is None:
            with self._gate:
                self._all.add(own := Mutex())
            self._thread.lock = own
        elif self._wanted and not own._is_owned():
            with self._gate:  # or a busy thread would take its lock again before the seizer woke
                pass
        return own  # type: ignore[no-any-return]

    def exempt_thread(self) -> None:
        """Let this thread pass for ever: it works only on behalf of threads that hold the lock."""
        self._thread.lock = Mutex()
        self._thread.lock.acquire()

    def seize(self) -> ExitStack:
        """Keep new holders out, and wait for the present ones to leave. Closing the result undoes that."""
        with ExitStack() as held:
            held.enter_context(self._gate)
            held.callback(setattr, self, "_wanted", False)
            self._wanted = True
            for lock in list(self._all):
                held.enter_context(lock)
            return held.pop_all()


no_fork = SharedLock()
before_fork: list[Callable[[], None]] = []
"""Called just before a fork, when no operation is in flight."""

_during_fork = ExitStack()


def _prepare() -> None:
    _during_fork.enter_context(no_fork.seize())
    for callback in before_fork:
        callback()


def _resume() -> None:
    _during_fork.pop_all().close()  # emptied first, since the next fork may begin as soon as the gate opens


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_prepare, after_in_parent=_resume, after_in_child=_resume)
