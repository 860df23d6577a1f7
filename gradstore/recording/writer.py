"""Write a run's steps on a background thread, through a queue with limits in bytes and in time."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING

from multiformats import CID

from gradstore.codecs.compressor import Compressor
from gradstore.codecs.registry import CodecLike
from gradstore.errors import GradStoreError, InvalidInputError
from gradstore.history.version import Version
from gradstore.recording.budget import Budget, Sizes
from gradstore.recording.loop import Loop
from gradstore.recording.run import latest_with, recorded
from gradstore.recording.step import Step
from gradstore.runs.attachments import BUDGET, LOST_STEPS, SNAPSHOT
from gradstore.runtime.forks import no_fork
from gradstore.runtime.mutex import Monitor
from gradstore.runtime.threads import start_thread
from gradstore.store import Store, context_of
from gradstore.tensorlogic.put import Attachment, put

if TYPE_CHECKING:
    from gradstore.recording.pusher import Pusher

MAX_RETRY_STEPS = 100
"""The most steps between two attempts to write to a store that has failed. Each attempt copies a snapshot."""

_FAILURES = (GradStoreError, OSError, MemoryError)


class Queue:
    """Runs tasks in order on a background thread. Once a task fails, no other runs and every call raises its error."""

    def __init__(self, max_bytes: int, max_seconds: float) -> None:
        self._max_bytes, self._max_seconds = max_bytes, max_seconds
        self._monitor = Monitor()  # guards the attributes below
        self._tasks: deque[tuple[int, Callable[[], object], float]] = deque()  # size, task and time of adding
        self._bytes = 0
        self._running = False
        self._error: BaseException | None = None

    def add(self, size: int, task: Callable[[], object]) -> None:
        """Waits until the queue is empty, or has room for `size` bytes and no task that is overdue."""

        def has_room() -> bool:
            return self._bytes + size <= self._max_bytes and time.monotonic() - self._tasks[0][2] < self._max_seconds

        self._wait_for(lambda: not self._tasks or has_room())
        with self._monitor:
            self._bytes += size
            self._tasks.append((size, task, time.monotonic()))
        self._wake()

    def flush(self) -> None:
        self._wait_for(lambda: not self._tasks)

    def check(self) -> None:
        if self._error:
            raise self._error

    def is_locked(self) -> bool:
        """Whether the calling thread is in the middle of using the queue, as a signal handler may find."""
        return self._monitor.is_held_by_this_thread()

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

    def __init__(self, store: Store, run: str, loop: Loop, head: Version | None, sizes: Callable[[], Sizes]) -> None:
        self._store, self._run, self._options = store, run, (options := loop.options)
        self._ref, self._codec = loop.rank.ref(run) if loop.rank else run, options.payload_codec
        self._window: deque[tuple[CID, Step]] = deque(maxlen=options.window)  # each step with its parent
        self._was_finite = True
        self._last_number = -1
        snapshot = head and latest_with(store, head, SNAPSHOT)
        self._head, self._last_snapshot = head.cid if head else None, snapshot.cid if snapshot else None
        self._draft: CID | None = None
        self._failed_at: int | None = None
        self._snapshot_from: int | None = None
        self.warnings: deque[str] = deque()
        """For the training thread to issue, since a warning filter may turn one into an exception."""
        warn = self.warnings.append
        self._budget = None if options.max_bytes is None else Budget(store, run, loop, sizes(), head, warn)
        self.pusher: Pusher | None = None
        if options.push_to is not None:
            from gradstore.recording import pusher

            self.pusher = pusher.Pusher(store, run, self._ref, options.push_to, self._head, warn)

    def start(self) -> None:
        if self.pusher:
            self.pusher.start()
        if self._budget:
            self._budget.shrink_file(self._head, self.pusher)

    def close(self) -> None:
        """Wait until the remote has every step that has been written."""
        if self.pusher:
            if self._draft:
                self.pusher.add(self._ref, self._draft)
            self.pusher.close()

    def takes_snapshot(self, number: int) -> bool:
        """Called by the training thread: whether the step that now begins must have a snapshot."""
        if not self._options.records_step(number):
            return False
        if is_due := (first := self._snapshot_from) is not None and number >= first:
            self._snapshot_from = None
        return is_due or bool(self._budget and self._failed_at is None and self._budget.takes_snapshot(number))

    def write(self, step: Step) -> None:
        if not self._can_follow(step):
            self._last_number = max(self._last_number, step.number)
            return
        self._last_number, parent = step.number, self._head
        try:
            if self._budget:
                self._budget.make_room(step, parent, self.pusher)
            self._head, self._draft = self._append(step, self._codec), None
            if self.pusher:
                self.pusher.add(self._ref, self._head)
            if self._budget:
                self._budget.add(self._head, step.is_snapshot)
            if self._failed_at is not None:
                self._failed_at = None
                self.warnings.append(f"recording has resumed from a snapshot at step {step.number}")
            if step.is_snapshot:
                self._last_snapshot = self._head
            if self._window.maxlen and parent:
                self._add_to_window(parent, step)
        except _FAILURES as error:
            if self._options.on_error == "raise":
                raise
            self._note_failure(step, error)

    def write_draft(self, step: Step) -> None:
        """Write a copy of a step whose iteration may go on. If it does, `write` replaces that version."""
        if self._can_follow(step):
            copy = replace(step, attachments={**step.attachments}, meta={**step.meta}, finishers=[*step.finishers])
            try:
                self._draft = self._append(copy, deepcopy(self._codec))  # a Compressor must see each step once
            except _FAILURES as error:
                self.warnings.append(f"step {step.number} could not be written at SIGTERM: {error}")

    def _can_follow(self, step: Step) -> bool:
        """After a signal a step may be queued twice. After a failure only a snapshot can be restored."""
        return step.number > self._last_number and (self._failed_at is None or step.is_snapshot)

    def _append(self, step: Step, codec: CodecLike | Compressor) -> CID:
        while step.finishers:
            step.finishers.pop(0)(step)
        if step.is_snapshot:
            step.attachments[SNAPSHOT] = replace(step.attachments[SNAPSHOT], against=self._last_snapshot)
        if self._failed_at is not None and self._head:
            step.meta[LOST_STEPS] = step.number - next(self._store.log(self._head)).step - 1
        if self._budget:
            step.attachments[BUDGET] = Attachment(list(self._budget.mark))
        codec = "fingerprint" if self._window.maxlen else codec
        cid = self._put(step, self._head, None if self._draft else self._ref, codec)
        if self._draft:
            self._store.set_ref(self._ref, cid, expect=self._draft)
            if self._draft in self._store.heads:
                self._store.drop(self._draft)
        return cid

    def _note_failure(self, step: Step, error: BaseException) -> None:
        with suppress(*_FAILURES):  # if only the final sync has failed, the ref has moved all the same
            tip = recorded(self._store, self._ref)
            if tip.step == step.number and tip.parents == ((self._head,) if self._head else ()) and not self._draft:
                self._head = tip.cid
        if self._failed_at is None:
            self._failed_at = step.number
            self.warnings.append(
                f"recording has stopped at step {step.number}: {error}. Training goes on, and recording resumes "
                "from a snapshot when the store can be written again"
            )
        self._snapshot_from = step.number + 1 + min((step.number - self._failed_at) // 4, MAX_RETRY_STEPS)

    def _add_to_window(self, parent: CID, step: Step) -> None:
        step.attachments.pop(SNAPSHOT, None)
        self._window.append((parent, step))
        is_finite = not any(tensor.nonfinite for tensor in next(self._store.log(self._ref)).tensors.values())
        if self._was_finite and not is_finite:
            self.dump()
        self._was_finite = is_finite

    def dump(self) -> str:
        """Store the window as a branch of the run, so that its versions have the same steps and history digests."""
        if not self._window:
            raise InvalidInputError("there is nothing to dump: dump() needs record(window=N) and at least one step")
        ref = f"{self._run}/window-{self._window[-1][1].number}{self._ref.removeprefix(self._run)}"
        parent = self._window[0][0]
        for _, step in self._window:
            parent = self._put(step, parent, None, self._codec)
        self._store.set_ref(ref, str(parent))
        if self.pusher:
            self.pusher.add(ref, parent)
        return ref

    def _put(self, step: Step, parent: CID | None, ref: str | None, codec: CodecLike | Compressor) -> CID:
        context, parents = context_of(self._store), [parent] if parent else []
        deltas = not (self._budget and step.is_snapshot)  # or a kept snapshot would keep a chain of earlier ones
        with no_fork():
            return put(
                context, step.gradients, parents, ref, step.number, codec, None, step.meta, step.attachments, deltas
            ).cid()
