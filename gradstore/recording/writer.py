"""Write a run's steps in the background, through a queue bounded in bytes."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from multiformats import CID

from gradstore.codecs.compressor import Compressor
from gradstore.codecs.registry import CodecLike
from gradstore.errors import InvalidInputError
from gradstore.recording.capture import Captured
from gradstore.recording.run import SNAPSHOT
from gradstore.runtime.mutex import Monitor
from gradstore.runtime.threads import start_thread
from gradstore.store import Store
from gradstore.tensorlogic.put import Attachment


@dataclass
class Step:
    """A version that waits to be written. It owns all that it holds."""

    number: int
    gradients: Any = field(default_factory=dict)
    attachments: dict[str, Attachment] = field(default_factory=dict)
    meta: dict[str, Any] = field(default_factory=dict)
    nbytes: int = 0
    finishers: list[Callable[["Step"], None]] = field(default_factory=list)
    """They add what a device has yet to report. The writer calls them, so that training need not wait."""

    def attach(self, name: str, captured: Captured, **options: Any) -> None:
        self.attachments[name] = Attachment(captured.value, **options)
        self.nbytes += captured.nbytes


class Queue:
    """Runs tasks in order on a thread of its own. After one has failed, none runs, and each call raises its error."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._monitor = Monitor()  # guards all that follows
        self._tasks: deque[tuple[int, Callable[[], object]]] = deque()
        self._bytes = 0
        self._running = False
        self._error: BaseException | None = None

    def add(self, size: int, task: Callable[[], object]) -> None:
        """Waits for room. A task that is larger than the whole queue goes in alone."""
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
        self._wake()  # a Ctrl-C may have kept `add` from it
        self._monitor.wait_until(is_ready)
        self.check()

    def _wake(self) -> None:
        """Only a thread that runs sets `_running`, so a start that is interrupted is simply made again."""
        with self._monitor:
            if self._running or not self._tasks:
                return
        if not start_thread(self._work, "gradstore-recorder", daemon=False):
            self._work()

    def _work(self) -> None:
        """The thread lives only while there is work, and is no daemon: so exit waits for the queue, and no longer."""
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
    """Appends steps to a ref. With a window, they go there as fingerprints, and the last few are held back."""

    def __init__(self, store: Store, run: str, suffix: str, codec: CodecLike | Compressor, window: int) -> None:
        """`suffix` tells one rank's refs from another's."""
        self._store, self._run, self._suffix, self._codec = store, run, suffix, codec
        self._window: deque[tuple[CID | None, Step]] = deque(maxlen=window)
        self._was_finite = True
        self._last_number = -1
        self.head: CID | None = None
        self.snapshot: CID | None = None

    def write(self, step: Step) -> None:
        if step.number == self._last_number:  # sent again, since a Ctrl-C hid that it had been taken
            return
        self._last_number = step.number
        while step.finishers:
            step.finishers.pop(0)(step)
        if has_snapshot := SNAPSHOT in step.attachments:
            step.attachments[SNAPSHOT] = replace(step.attachments[SNAPSHOT], against=self.snapshot)
        parent = self.head
        codec = "fingerprint" if self._window.maxlen else self._codec
        self.head = self._put(step, parent, self._run + self._suffix, codec)
        self.snapshot = self.head if has_snapshot else self.snapshot
        if self._window.maxlen and parent:
            step.attachments.pop(SNAPSHOT, None)
            self._window.append((parent, step))
            is_finite = not any(tensor.nonfinite for tensor in next(self._store.log(self.head)).tensors.values())
            if self._was_finite and not is_finite:
                self.dump()
            self._was_finite = is_finite

    def dump(self) -> str:
        """Store the window on top of the version before it, so that it has the same steps and digests."""
        if not self._window:
            raise InvalidInputError("there is nothing to dump: that takes record(window=N), and at least one step")
        ref, parent = f"{self._run}/window-{self._window[-1][1].number}{self._suffix}", self._window[0][0]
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
