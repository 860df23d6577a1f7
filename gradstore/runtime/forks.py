"""Make `fork` safe by letting it happen only between calls into gradstore.

A forked child has one thread. A lock that another thread held (ours, numba's, an import's) would stay locked in the
child forever, and an open LMDB file must not cross a fork at all. So every call runs inside `with no_fork():`, and a
fork waits until no call is in flight.
"""

import logging  # noqa: F401  (its fork hook takes a lock that numba needs, and must run after ours)
import os
import threading
from collections.abc import Callable
from typing import TypeVar
from weakref import WeakSet

from gradstore.runtime.mutex import Mutex

T = TypeVar("T")


class SharedLock:
    """A reentrant readers-writer lock: `with lock():` shares it, and `lock.alone(work)` takes it exclusively.

    To share it, a thread holds a mutex of its own. Unlike a reader count, that stays right after a Ctrl-C.
    """

    def __init__(self) -> None:
        self._local = threading.local()
        self._gate = Mutex()  # held by the exclusive holder; guards `_mutexes`
        self._mutexes: WeakSet[Mutex] = WeakSet()
        self._is_wanted_exclusively = False

    def __call__(self) -> Mutex:
        own: Mutex | None = getattr(self._local, "mutex", None)
        if own is None:
            with self._gate:
                self._mutexes.add(own := Mutex())
            self._local.mutex = own
        elif self._is_wanted_exclusively and not own.is_held_by_this_thread():
            with self._gate:  # wait here, or a busy thread would starve the thread that wants exclusive access
                pass
        return own

    def exempt_thread(self) -> None:
        """Never block this thread. For a pool thread, which works only on behalf of threads that hold the lock."""
        self._local.mutex = Mutex()
        self._local.mutex.acquire()

    def alone(self, work: Callable[[], T]) -> T:
        """Run `work` once the present holders have left, while new ones wait."""
        held: list[Mutex] = []
        releases = map(Mutex.release, held)
        try:
            self.acquire_exclusively(held)
            return work()
        finally:
            list(releases)

    def acquire_exclusively(self, held: list[Mutex]) -> None:
        """Appends each acquired mutex to `held`, in a built-in loop so that a Ctrl-C cannot come in between."""
        held.extend(filter(Mutex.acquire, [self._gate]))
        try:
            self._is_wanted_exclusively = True
            held.extend(filter(Mutex.acquire, list(self._mutexes)))
        finally:
            self._is_wanted_exclusively = False


no_fork = SharedLock()
before_fork: list[Callable[[], None]] = []
"""Functions to call just before a fork, when no call into gradstore is in flight."""

_held_during_fork: list[Mutex] = []


def _prepare_fork() -> None:
    no_fork.acquire_exclusively(_held_during_fork)
    for callback in before_fork:
        callback()


def _finish_fork() -> None:
    held, _held_during_fork[:] = _held_during_fork[:], []  # emptied first: the next fork may begin once the gate opens
    list(map(Mutex.release, held))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_prepare_fork, after_in_parent=_finish_fork, after_in_child=_finish_fork)
