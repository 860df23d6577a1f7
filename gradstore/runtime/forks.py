"""Make `fork` safe by letting it happen only between operations.

A forked child has one thread. A lock that another thread held (ours, numba's, an import's) would stay
locked in it for ever, and an LMDB environment must not cross a fork at all. So every operation runs
inside `with no_fork:`, and a fork waits until none is in flight.
"""

import logging  # noqa: F401  (its fork hook takes a lock that numba needs, and must run after ours)
import os
import threading
from collections.abc import Callable


class SharedLock:
    """Many threads may hold it with `with`, again and again; or one alone, with `seize`."""

    def __init__(self) -> None:
        self._thread = threading.local()
        self.reset()

    def reset(self) -> None:
        """Forget all other threads, as a forked child must."""
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._holders = self._own()
        self._seized = False

    def exempt_thread(self) -> None:
        """Let this thread pass for ever: it works only on behalf of threads that hold the lock."""
        self._thread.depth = 1

    def __enter__(self) -> None:
        depth = getattr(self._thread, "depth", 0)
        if not depth:
            with self._lock:
                while self._seized:
                    self._changed.wait()
                self._holders += 1
        self._thread.depth = depth + 1

    def __exit__(self, *_: object) -> None:
        self._thread.depth -= 1
        if not self._thread.depth:
            with self._lock:
                self._holders -= 1
                if self._seized:
                    self._changed.notify_all()

    def seize(self) -> None:
        """Keep new holders out and wait for the present ones to leave."""
        with self._lock:
            self._changed.wait_for(lambda: not self._seized)
            self._seized = True
            try:
                self._changed.wait_for(lambda: self._holders <= self._own())
            except BaseException:
                self._seized = False
                self._changed.notify_all()
                raise

    def release(self) -> None:
        """Undo `seize`."""
        with self._lock:
            self._seized = False
            self._changed.notify_all()

    def _own(self) -> int:
        return min(getattr(self._thread, "depth", 0), 1)


no_fork = SharedLock()
before_fork: list[Callable[[], None]] = []
"""Called just before a fork, when no operation is in flight."""


def _prepare() -> None:
    no_fork.seize()
    for callback in before_fork:
        callback()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_prepare, after_in_parent=no_fork.release, after_in_child=no_fork.reset)
