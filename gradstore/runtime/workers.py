"""Run jobs on a shared pool of threads, with results in order and memory bounded."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from gradstore.runtime.forks import before_fork, no_fork

T = TypeVar("T")
Job = tuple[int, Callable[[], T]]
"""The bytes that a function works on, and the function."""

BATCH_BYTES = 1 << 19  # small jobs travel together: a hand-over costs as much as 50 KB of work
WINDOW_BYTES = 48 << 20  # keeps the threads busy while the caller waits for the disk
JOB_OVERHEAD_BYTES = 2048


def default_threads() -> int:
    """The cores that this process may use, up to 16."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, 16)


class _Pool:
    """Daemon threads. ThreadPoolExecutor refuses work once exit has begun, when a last flush needs it."""

    def __init__(self, threads: int) -> None:
        self.queue: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        for _ in range(threads):
            thread = threading.Thread(target=self._serve, name="gradstore", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # at exit, or at the process's thread limit
                break
            self._threads.append(thread)

    def __bool__(self) -> bool:
        return bool(self._threads)

    def stop(self) -> None:
        for _ in self._threads:
            self.queue.put(None)
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        no_fork.exempt_thread()
        while task := self.queue.get():
            _settle(*task)
            del task


def _settle(future: Future[T], function: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


_pools: dict[int, _Pool] = {}
_pools_lock = threading.Lock()


def _pool(threads: int) -> _Pool:
    with _pools_lock:
        if threads not in _pools:
            _pools[threads] = _Pool(threads)
        return _pools[threads]


def _stop_pools() -> None:
    while _pools:
        _pools.popitem()[1].stop()


before_fork.append(_stop_pools)


class Workers:
    """The jobs of one operation. Leaving the `with` block waits for those that still run."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._pending: set[Future[Any]] = set()

    def __enter__(self) -> "Workers":
        no_fork.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for future in [future for future in self._pending.copy() if not future.cancel()]:
                future.exception()
        finally:
            no_fork.__exit__()

    def start(self, function: Callable[[], T]) -> Callable[[], T]:
        """Begin `function` in the background; the result waits for it."""
        pool = _pool(self._threads) if self._threads > 1 else None
        if not pool:
            result = function()
            return lambda: result
        future: Future[T] = Future()
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        pool.queue.put((future, function))
        return future.result

    def map(self, jobs: Iterable[Job[T]]) -> Iterator[T]:
        """Yield each job's result in order, drawing on `jobs` only a window ahead."""
        running: deque[tuple[int, Callable[[], list[T]]]] = deque()
        batch: list[Callable[[], T]] = []
        batch_bytes = running_bytes = 0
        for size, function in jobs:
            batch.append(function)
            batch_bytes += size + JOB_OVERHEAD_BYTES
            if batch_bytes >= BATCH_BYTES:
                running.append((batch_bytes, self.start(_together(batch))))
                running_bytes += batch_bytes
                batch, batch_bytes = [], 0
            while running_bytes > WINDOW_BYTES:
                done_bytes, wait = running.popleft()
                running_bytes -= done_bytes
                yield from wait()
        rest = _together(batch)
        running.append((batch_bytes, self.start(rest) if running and batch else rest))
        while running:
            yield from running.popleft()[1]()

    def run(self, jobs: Iterable[Job[None]]) -> None:
        """Do jobs that have no result."""
        deque(self.map(jobs), maxlen=0)


def _together(batch: list[Callable[[], T]]) -> Callable[[], list[T]]:
    return lambda: [function() for function in batch]
