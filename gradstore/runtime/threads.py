"""Start threads: a pool that all stores of a process share, and separate threads for network calls.

ThreadPoolExecutor would not do. It refuses work once the interpreter has begun to exit, when a last flush needs it.
"""

import os
import threading
from _thread import start_new_thread
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from gradstore.runtime.forks import before_fork, no_fork

T = TypeVar("T")
R = TypeVar("R")

NETWORK_CALLS = 8  # in flight at a time

_Inbox = SimpleQueue[Callable[[], None] | None]
_pool: dict[_Inbox, threading.Thread] = {}
_idle: list[_Inbox] = []


def default_threads(waiting: bool = False) -> int:
    """The number of usable cores, up to 16. Work that is `waiting` for a network gets at least 8 threads."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(max(cores, NETWORK_CALLS * waiting), 16)


def start_thread(work: Callable[[], None], name: str, daemon: bool = True) -> threading.Thread | None:
    """Returns None if the interpreter is exiting or the process is at its limit. The caller then does the work.

    A Ctrl-C inside `Thread.start` can leave a lock of `threading` held, and then no thread of the process can ever
    start or end. So a brief low-level thread makes that call: signal handlers run in the main thread only.
    """
    thread = threading.Thread(target=work, name=name, daemon=daemon)
    has_started: SimpleQueue[bool] = SimpleQueue()

    def start() -> None:
        try:
            with suppress(RuntimeError):
                thread.start()
        finally:
            has_started.put(thread.ident is not None)

    try:
        start_new_thread(start, ())
    except RuntimeError:
        return None
    return thread if has_started.get() else None


def submit(task: Callable[[], None]) -> bool:
    """Run `task` at once on an idle or new thread of the pool. Returns False if no thread could be started.

    Call this inside `no_fork`. The task must not raise.
    """
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        if not (thread := start_thread(partial(_serve, inbox), "gradstore")):
            return False
        _pool[inbox] = thread
    inbox.put(task)
    return True


def _serve(inbox: _Inbox) -> None:
    no_fork.exempt_thread()
    while task := inbox.get():
        task()
        del task  # it may hold the last reference to a large array
        _idle.append(inbox)


def _stop_pool() -> None:
    _idle.clear()  # first, so that a Ctrl-C below cannot leave a stopped thread in `_idle`
    while _pool:
        inbox, thread = _pool.popitem()
        inbox.put(None)
        thread.join()
    _idle.clear()


before_fork.append(_stop_pool)


def overlapped(call: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`, with several network calls in flight. After an error, the results of those in flight are ignored."""
    in_flight: deque[Future[R]] = deque()
    for item in items:
        if len(in_flight) == NETWORK_CALLS:
            yield in_flight.popleft().result()
        in_flight.append(_start_network_call(partial(call, item)))
    while in_flight:
        yield in_flight.popleft().result()


def interruptibly(call: Callable[[], R]) -> R:
    """Make a blocking call into a library that ignores Ctrl-C, so that Ctrl-C still ends the wait."""
    return _start_network_call(call).result() if threading.current_thread() is threading.main_thread() else call()


def _start_network_call(call: Callable[[], R]) -> Future[R]:
    """The call gets a daemon thread outside the pool, so that a silent server can block neither a fork nor exit."""
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    if not start_thread(run, "gradstore-network"):
        run()
    return future
