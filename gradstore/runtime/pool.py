"""The threads that all stores of a process share.

They are plain daemon threads: ThreadPoolExecutor refuses work once exit has begun, when a last flush needs it.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from gradstore.runtime.forks import before_fork, no_fork
from gradstore.runtime.mutex import Mutex

_tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
_threads: list[threading.Thread] = []
_growing = Mutex()
_current_core = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else None


def default_threads(waiting: bool = False) -> int:
    """The cores that this process may use, up to 16. Work that is `waiting` for a network gets at least 8."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(max(cores, 8 * waiting), 16)


def start(task: Callable[[], None], copies: int) -> int:
    """Run `task`, which must not raise, on up to `copies` threads; return on how many. Call inside `no_fork`."""
    with _growing:
        while len(_threads) < copies:
            thread = threading.Thread(target=_serve, name="gradstore", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # at exit, or at the process's limit
                copies = len(_threads)
            else:
                _threads.append(thread)
    here = _current_core() if _current_core else None
    for copy in range(copies):
        _tasks.put(task if here is None else partial(_on_own_core, task, here, copy))
    return copies


def _on_own_core(task: Callable[[], None], callers_core: int, copy: int) -> None:
    """Linux often wakes a thread on its waker's core, and takes longer than a whole get to move it to an idle one."""
    with suppress(OSError, ValueError):
        if _current_core and _current_core() == callers_core:
            cores = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, [cores[(cores.index(callers_core) + 1 + copy) % len(cores)]])
            os.sched_setaffinity(0, cores)
    task()


def _serve() -> None:
    no_fork.exempt_thread()
    while task := _tasks.get():
        task()
        del task  # it may hold the last reference to a large array


def _stop() -> None:
    for _ in _threads:
        _tasks.put(None)
    while _threads:
        _threads.pop().join()


before_fork.append(_stop)
