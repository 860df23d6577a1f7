"""Run a stream of jobs on several threads, with results in order and memory bounded.

The threads draw on the stream themselves. If the caller fed them, it would hold the GIL while they starved.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from gradstore.runtime import pool
from gradstore.runtime.forks import no_fork
from gradstore.runtime.mutex import Monitor, Mutex

LARGE_BYTES = 32 << 10  # a smaller job is mostly Python, so two at once only fight over the GIL
BATCH_JOBS = 256
LEAD_JOBS = 128
WINDOW_BYTES = 48 << 20  # how far the threads may run ahead of the caller


class Job(NamedTuple):
    size: int
    """The bytes that it works on."""
    work: Callable[[], Any]
    aside: bool = False
    """If so, its result is dropped, and however long it takes it holds up no other."""
    ahead: bool = False
    """If so, the jobs that follow wait for its work, so it is begun early. It must be `aside` too."""


def run(jobs: Iterable[Job], threads: int, consume: Callable[[Any], None] | None = None) -> None:
    """Do all jobs, and call `consume` in this thread with each result in order.

    The first error stops the stream, and is raised once no job is running any more.
    """
    with no_fork():
        stream = _with_lead(jobs)
        for job in stream:  # threads wait for the first large job, so a small put or get never wakes them
            if job.size >= LARGE_BYTES and threads > 1:
                shared = _Shared(chain([job], stream), consume)
                if pool.start(shared.help, threads if consume else threads - 1):
                    return shared.finish()
            result = job.work()
            if consume and not job.aside:
                consume(result)
    return None


def _with_lead(jobs: Iterable[Job]) -> Iterator[Job]:
    """Lets each job that is `ahead` overtake up to LEAD_JOBS others, which all keep their order."""
    held: deque[Job] = deque()
    lead = 0
    for job in jobs:
        if job.ahead:
            lead = LEAD_JOBS
            yield job
        else:
            held.append(job)
            if len(held) > lead:
                yield held.popleft()
    yield from held


class _Shared:
    """The state of one `run`. With nothing to consume, the caller works beside its helpers."""

    def __init__(self, jobs: Iterable[Job], consume: Callable[[Any], None] | None) -> None:
        self._jobs, self._consume = iter(jobs), consume
        self._drawing = Mutex()
        self._monitor = Monitor()  # guards all that follows
        self._results: dict[int, tuple[int, list[Any]]] = {}
        self._batches = self._bytes_ahead = self._working = 0
        self._ended = False
        self._error: BaseException | None = None

    def finish(self) -> None:
        try:
            if self._consume:
                self._deliver(self._consume)
            while not self._ended:
                self._step()
        except BaseException as error:
            self._fail(error)
        with self._monitor:
            self._monitor.wait_for(lambda: not self._working)
        if self._error:
            raise self._error

    def help(self) -> None:
        with self._monitor:
            self._working += 1
        try:
            while not self._ended:
                self._step()
        except BaseException as error:
            self._fail(error)
        finally:
            with self._monitor:
                self._working -= 1
                self._monitor.notify_all()

    def _step(self) -> None:
        """Draw jobs up to and with the next large one, and do them."""
        with self._drawing:
            with self._monitor:
                self._monitor.wait_for(lambda: self._bytes_ahead <= WINDOW_BYTES or self._ended)
                if self._ended:
                    return
            batch = self._draw()
            aside = batch.pop() if batch and batch[-1].aside else None
            number, size = self._batches, sum(job.size for job in batch)
            with self._monitor:
                self._batches += 1
                self._bytes_ahead += size if self._consume else 0
            if all_small := len(batch) == BATCH_JOBS:
                self._do(number, size, batch)
        if not all_small:
            self._do(number, size, batch)
        if aside:
            aside.work()

    def _draw(self) -> list[Job]:
        batch = []
        for job in self._jobs:
            batch.append(job)
            if job.size >= LARGE_BYTES or job.aside or len(batch) == BATCH_JOBS:
                return batch
        self._ended = True
        return batch

    def _do(self, number: int, size: int, batch: list[Job]) -> None:
        results = [job.work() for job in batch]
        if self._consume:
            with self._monitor:
                self._results[number] = size, results
                self._monitor.notify_all()

    def _deliver(self, consume: Callable[[Any], None]) -> None:
        def is_due() -> bool:
            return number in self._results or self._error is not None or (self._ended and not self._working)

        number = 0
        while True:
            with self._monitor:
                self._monitor.wait_for(is_due)
                if number not in self._results:
                    return
                size, results = self._results.pop(number)
                self._bytes_ahead -= size
                self._monitor.notify_all()
            for result in results:
                consume(result)
            number += 1

    def _fail(self, error: BaseException) -> None:
        with self._monitor:
            self._error = self._error or error
            self._ended = True
            self._monitor.notify_all()
