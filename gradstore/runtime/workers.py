"""Run a stream of jobs on several threads, with results in order and memory bounded.

The worker threads take jobs from the stream themselves. If the caller handed them out, it would hold the GIL while the
workers sat idle.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar, copy_context
from functools import partial
from itertools import chain, count
from typing import Any, NamedTuple

from gradstore.runtime.forks import no_fork
from gradstore.runtime.mutex import Monitor, Mutex
from gradstore.runtime.threads import submit

LARGE_BYTES = 32 << 10  # a smaller job is mostly Python, so two at once only fight over the GIL
BATCH_JOBS = 256
LEAD_JOBS = 128
WINDOW_BYTES = 48 << 20  # how far the workers may run ahead of the consumer

_threads = ContextVar("threads", default=1)


class Job(NamedTuple):
    size: int
    """The number of bytes that the job works on."""
    work: Callable[[], Any]
    background: bool = False
    """The result is dropped, and the results of later jobs do not wait for this job."""
    early: bool = False
    """Later jobs need this job's work, so it overtakes up to `LEAD_JOBS` others. Requires `background=True`."""


def run(jobs: Iterable[Job], threads: int, consume: Callable[[Any], None] | None = None) -> None:
    """Run all jobs, and call `consume` in this thread with each result in order.

    The first error stops the stream, and is raised once no job is running any more.
    """
    with no_fork():
        copy_context().run(_run, jobs, threads, consume)


def threads_of_this_run() -> int:
    """Within a job, the `threads` of its run, for a job that splits its work further. Anywhere else, 1."""
    return _threads.get()


def _run(jobs: Iterable[Job], threads: int, consume: Callable[[Any], None] | None) -> None:
    _threads.set(threads)
    stream = _early_jobs_first(jobs)
    for job in stream:
        if job.size >= LARGE_BYTES and threads > 1:  # so a small put or get never wakes a thread
            _ParallelRun(chain([job], stream), consume).run(threads)
            return
        result = job.work()
        if consume and not job.background:
            consume(result)


def _early_jobs_first(jobs: Iterable[Job]) -> Iterator[Job]:
    delayed: deque[Job] = deque()
    lead = 0
    for job in jobs:
        if job.early:
            lead = LEAD_JOBS
            yield job
        else:
            delayed.append(job)
            if len(delayed) > lead:
                yield delayed.popleft()
    yield from delayed


class _ParallelRun:
    """The calling thread consumes the results. If there is no consumer, it runs jobs as one of the workers."""

    def __init__(self, jobs: Iterator[Job], consume: Callable[[Any], None] | None) -> None:
        self._jobs, self._consume = jobs, consume
        self._stream_lock = Mutex()
        self._monitor = Monitor()  # guards the fields below
        self._results: dict[int, tuple[int, list[Any]]] = {}  # by batch number: the batch's bytes and results
        self._batches = self._unconsumed_bytes = self._active_workers = 0
        self._ended = False
        self._error: BaseException | None = None

    def run(self, threads: int) -> None:
        try:
            workers = sum(
                submit(partial(self._work, threads)) for _ in range(threads if self._consume else threads - 1)
            )
            if self._consume:
                self._deliver(self._consume, has_workers=workers > 0)
            while not self._ended:
                self._run_batch()
        finally:
            self._ended = True  # before any call, where a second Ctrl-C could be raised
            with self._monitor:
                self._monitor.notify_all()
            self._monitor.wait_until(lambda: not self._active_workers)
        if self._error:
            raise self._error

    def _work(self, threads: int) -> None:
        _threads.set(threads)
        with self._monitor:
            self._active_workers += 1
        try:
            while not self._ended:
                self._run_batch()
        except BaseException as error:
            with self._monitor:
                self._error, self._ended = self._error or error, True
        with self._monitor:
            self._active_workers -= 1
            self._monitor.notify_all()

    def _run_batch(self) -> None:
        with self._stream_lock:
            self._monitor.wait_until(lambda: self._unconsumed_bytes <= WINDOW_BYTES or self._ended)
            if self._ended:
                return
            batch = self._take_batch()
            background = batch.pop() if batch and batch[-1].background else None
            number, size = self._batches, sum(job.size for job in batch)
            with self._monitor:
                self._batches += 1
                self._unconsumed_bytes += size if self._consume else 0
            if all_small := len(batch) == BATCH_JOBS:  # under the lock, so that no other worker competes for the GIL
                self._run_jobs(number, size, batch)
        if not all_small:
            self._run_jobs(number, size, batch)
        if background:
            background.work()

    def _take_batch(self) -> list[Job]:
        """The next small jobs of the stream, and the large or background job that follows them."""
        batch = []
        for job in self._jobs:
            batch.append(job)
            if job.size >= LARGE_BYTES or job.background or len(batch) == BATCH_JOBS:
                return batch
        self._ended = True
        return batch

    def _run_jobs(self, number: int, size: int, batch: list[Job]) -> None:
        results = [job.work() for job in batch]
        if self._consume:
            with self._monitor:
                self._results[number] = size, results
                self._monitor.notify_all()

    def _deliver(self, consume: Callable[[Any], None], has_workers: bool) -> None:
        def can_go_on() -> object:
            return number in self._results or self._error or (self._ended and not self._active_workers)

        for number in count():
            if not has_workers:
                self._run_batch()
            self._monitor.wait_until(can_go_on)
            with self._monitor:
                if number not in self._results:
                    return
                size, results = self._results.pop(number)
                self._unconsumed_bytes -= size
                self._monitor.notify_all()
            for result in results:
                consume(result)
