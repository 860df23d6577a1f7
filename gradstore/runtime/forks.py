"""Make `fork` safe by letting it happen only between operations.

A forked child has one thread. A lock that another thread held (ours, numba's, an import's) would stay
locked in it for ever, and an LMDB environment must not cross a fork at all. So every operation runs
inside `with no_fork():`, and a fork waits until none is in flight.
"""

import logging  # noqa: F401  (its fork hook takes a lock that numba needs, and must run after ours)
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar
from weakref import WeakSet

from gradstore.runtime.mutex import Mutex

T = TypeVar("T")


class SharedLock:
    """Many threads may hold it, again and again, in `with lock():`; or one `alone`.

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

    def alone(self, work: Callable[[], T]) -> T:
        """Run `work` once the present holders have left, while new ones wait."""
        held: list[Mutex] = []
        releases = map(Mutex.release, held)
        try:
            self.seize(held)
            return work()
        finally:
            list(releases)

    def seize(self, held: list[Mutex]) -> None:
        """Adds what it takes to `held`. No signal is looked for within a built-in loop, so that list is never wrong."""
        held.extend(filter(Mutex.acquire, [self._gate]))
        try:
            self._wanted = True
            held.extend(filter(Mutex.acquire, list(self._all)))
        finally:
            self._wanted = False


no_fork = SharedLock()
before_fork: list[Callable[[], None]] = []
"""Called just before a fork, when no operation is in flight."""

_during_fork: list[Mutex] = []


def _prepare() -> None:
    no_fork.seize(_during_fork)
    for callback in before_fork:
        callback()


def _resume() -> None:
    held, _during_fork[:] = _during_fork[:], []  # emptied first, since the next fork may begin once the gate opens
    list(map(Mutex.release, held))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_prepare, after_in_parent=_resume, after_in_child=_resume)
