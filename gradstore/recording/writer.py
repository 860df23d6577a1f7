"""Write a run's steps on a background thread, through a queue with a limit in bytes."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace

from multiformats import CID

from gradstore.codecs.compressor import Compressor
from gradstore.codecs.registry import CodecLike
from gradstore.errors import InvalidInputError
from gradstore.history.version import Version
from gradstore.recording.options import Options
from gradstore.recording.run import latest_with
from gradstore.recording.step import Step
from gradstore.runs.attachments import SNAPSHOT
from gradstore.runtime.mutex import Monitor
from gradstore.runtime.threads import start_thread
from gradstore.store import Store


class Queue:
    """Runs tasks in order on a background thread. Once a task fails, no other runs and every call raises its error."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._monitor = Monitor()  # guards the attributes below
        self._tasks: deque[tuple[int, Callable[[], object]]] = deque()
        self._bytes = 0
        self._running = False
        self._error: BaseException | None = None

    def add(self, size: int, task: Callable[[], object]) -> None:
        """Waits until the queue has room for `size` bytes. A task that exceeds the limit waits for an empty queue."""
        self._wait_for(lambda: not self._tasks or self._bytes + size <= self._limit)
        with self._monitor:
            self._bytes += size
            self._tasks.append((size, task))
        self._wake()

    def flush(self) -> None:
        self._wait_for(lambda: not self._tasks)

    def check(self) -> None:
        if self._error:
            raise self._error

    def _wait_for(self, is_ready: Callable[[], bool]) -> None:
        self._wake()  # in case a Ctrl-C interrupted `add` before it started the thread
        self._monitor.wait_until(is_ready)
        self.check()

    def _wake(self) -> None:
        """The new thread itself sets `_running`, so an interrupted start is retried by the next call."""
        with self._monitor:
            if self._running or not self._tasks:
                return
        if not start_thread(self._work, "gradstore-recorder", daemon=False):
            self._work()

    def _work(self) -> None:
        """The thread is not a daemon and ends when the queue is empty, so exit waits just for the pending writes."""
        with self._monitor:
            if self._running:
                return
            self._running = True
        while True:
            with self._monitor:
                if self._error:
                    self._tasks.clear()
                self._running = bool(self._tasks)
                self._monitor.notify_all()
                if not self._running:
                    return
            try:
                self._tasks[0][1]()
            except BaseException as error:
                self._error = error
            with self._monitor:
                self._bytes -= self._tasks.popleft()[0]


class Writer:
    """Appends steps to a ref. With `window=N` it writes fingerprints, and holds the last N steps in memory."""

    def __init__(self, store: Store, run: str, rank_suffix: str, options: Options, head: Version | None) -> None:
        self._store, self._run, self._rank_suffix, self._codec = store, run, rank_suffix, options.payload_codec
        self._window: deque[tuple[CID, Step]] = deque(maxlen=options.window)  # each step with its parent
        self._was_finite = True
        self._last_number = -1
        snapshot = head and latest_with(store, head, SNAPSHOT)
        self._head, self._last_snapshot = head.cid if head else None, snapshot.cid if snapshot else None

    def write(self, step: Step) -> None:
        if step.number == self._last_number:  # after a Ctrl-C the recorder may queue a step twice
            return
        self._last_number = step.number
        while step.finishers:
            step.finishers.pop(0)(step)
        if step.is_snapshot:
            step.attachments[SNAPSHOT] = replace(step.attachments[SNAPSHOT], against=self._last_snapshot)
        parent, codec = self._head, "fingerprint" if self._window.maxlen else self._codec
        self._head = self._put(step, parent, self._run + self._rank_suffix, codec)
        if step.is_snapshot:
            self._last_snapshot = self._head
        if self._window.maxlen and parent:
            step.attachments.pop(SNAPSHOT, None)
            self._window.append((parent, step))
            is_finite = not any(tensor.nonfinite for tensor in next(self._store.log(self._head)).tensors.values())
            if self._was_finite and not is_finite:
                self.dump()
            self._was_finite = is_finite

    def dump(self) -> str:
        """Store the window as a branch of the run, so that its versions have the same steps and history digests."""
        if not self._window:
            raise InvalidInputError("there is nothing to dump: dump() needs record(window=N) and at least one step")
        ref, parent = f"{self._run}/window-{self._window[-1][1].number}{self._rank_suffix}", self._window[0][0]
        for _, step in self._window:
            parent = self._put(step, parent, None, self._codec)
        self._store.set_ref(ref, str(parent))
        return ref

    def _put(self, step: Step, parent: CID | None, ref: str | None, codec: CodecLike | Compressor) -> CID:
        parents = [parent] if parent else []
        return self._store.put(
            step.gradients,
            parents,
            ref=ref,
            step=step.number,
            codec=codec,
            meta=step.meta,
            attachments=step.attachments,
        )
