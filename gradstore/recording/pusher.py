"""The option `push_to`: push a run from a background thread while it grows, and tell a slow remote from an outage."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from queue import Empty, SimpleQueue

from multiformats import CID

from gradstore.blocks.lmdb.local import LocalDatabase
from gradstore.errors import ConflictError, GradStoreError, InvalidInputError, StorageError
from gradstore.history import refs
from gradstore.history.ancestry import at_height, is_on_line, shared_length
from gradstore.history.node import Node
from gradstore.ipld.link import Link
from gradstore.runs.attachments import is_own_branch
from gradstore.runtime.mutex import Monitor
from gradstore.runtime.text import listed
from gradstore.runtime.threads import start_thread
from gradstore.store import Store, context_of
from gradstore.transfer.addresses import Address, absolute
from gradstore.transfer.connect import connect

PAUSE_SECONDS = (1.0, 15.0)  # between pushes; it grows with the run, since each push leaves a record on the remote
RETRY_SECONDS = (0.25, 10.0)
FAILING_SECONDS = 5.0
"""Pushes that have failed for this long are an outage."""
QUIET_SECONDS, PROBE_SECONDS = 10.0, 20.0
"""After a push has been quiet for the first time, a small request that takes the second is an outage too."""


def remote_refs(address: Address) -> list[str]:
    """The names that are taken on a remote, or none if it cannot be reached."""
    with suppress(StorageError), closing(connect(address, to_push=True)) as remote:
        return remote.records(refs.ref_names)
    return []


class Pusher:
    def __init__(
        self, store: Store, run: str, ref: str, address: Address, head: CID | None, warn: Callable[[str], None]
    ) -> None:
        """Raises an error if `address` is no remote, or has another run under `ref`. An outage is not an error."""
        self._store, self._run, self._ref, self._address, self._warn = store, run, ref, absolute(address), warn
        self._monitor, self._wakes = Monitor(), SimpleQueue[None]()
        self._pending: dict[str, CID] = {ref: head} if head else {}
        self.arrived_step = -1
        """The remote has the run up to this step."""
        self._deadline = math.inf
        self._started = self._heard_at = time.monotonic()
        self._retry_at, self._attempts = 0.0, 0
        self._probed_at: float | None = None
        self._failing_since: float | None = None
        self._error: Exception | None = None
        self._is_sending = self._is_down = self._is_closed = False
        self._given_up: list[tuple[int, int]] = []
        self._losses = 0
        with closing(connect(self._address, to_push=True)) as remote:
            self._where = remote.where
            if isinstance(remote, LocalDatabase) and remote.folder.samefile(store.path):
                raise InvalidInputError("push_to= names the store itself; name a folder, a bucket or another store")
        with suppress(StorageError):
            self._compare(head)

    def start(self) -> None:
        if not start_thread(self._push_until_closed, "gradstore-pusher"):
            raise StorageError("push_to= needs a thread, and this process cannot start another")

    def add(self, ref: str, version: CID) -> None:
        with self._monitor:
            self._pending[ref] = version

    def wake(self) -> None:
        """Push now, unless a failed push is waiting for its next attempt."""
        self._wakes.put(None)

    @contextmanager
    def hurrying(self, seconds: float) -> Iterator[None]:
        """Within the block, a remote that takes longer than `seconds` counts as an outage."""
        self._deadline = time.monotonic() + seconds
        try:
            yield
        finally:
            self._deadline = math.inf
            self.wake()

    def wait_for(self, step: int) -> bool:
        """Wait until `step` has arrived. Returns False in an outage."""
        self.wake()
        self._monitor.wait_until(lambda: self.arrived_step >= step or self._is_silent() or self._is_failing())
        return self.arrived_step >= step

    def note_deleted(self, ranges: list[tuple[int, int]]) -> None:
        """The budget has deleted these steps' payloads. In one outage, warnings come at ever longer intervals."""
        with self._monitor:
            if lost := [
                (max(first, self.arrived_step + 1), last) for first, last in ranges if last > self.arrived_step
            ]:
                self._given_up += lost
                self._losses += 1
                if self._losses.bit_count() == 1:
                    self._report_given_up()

    def close(self) -> None:
        """Push the rest. Even in an outage, one more attempt is made."""
        if self._is_closed:
            return
        with self._monitor:
            self._retry_at, self._probed_at, self._heard_at = 0.0, None, time.monotonic()
            last = self._attempts + 1 + self._is_sending
        self.wake()
        try:
            self._monitor.wait_until(
                lambda: not self._pending or self._is_silent() or (self._attempts >= last and self._is_failing())
            )
        finally:
            self._is_closed = True
            self.wake()
        with self._monitor:
            self._report_given_up()
            if self._pending:
                self._warn(
                    f"{self._where} lacks {listed([*map(repr, self._pending)])} from step {self.arrived_step + 1} on "
                    f"({self._cause}); send the rest with `gradstore push`"
                )

    @property
    def _cause(self) -> str:
        return str(self._error or "it does not answer in time")

    def _is_failing(self) -> bool:
        """Training does wait for an attempt that has reached the remote, or thinning would keep it from catching up."""
        return self._is_closed or (self._is_down and not self._is_sending)

    def _is_silent(self) -> bool:
        """A large upload shows no progress for a long time, so a small request checks that the remote is there."""
        now = time.monotonic()
        if self._probed_at is None and now - self._heard_at > QUIET_SECONDS:
            self._probed_at = now
            start_thread(self._probe, "gradstore-network")
        return now > self._deadline or (self._probed_at is not None and now - self._probed_at > PROBE_SECONDS)

    def _probe(self) -> None:
        with suppress(GradStoreError):
            self._read_tip()

    def _read_tip(self) -> Link | None:
        with closing(connect(self._address, to_push=True)) as remote:
            tip = refs.find_ref(remote, self._ref)
        self._hear()
        return tip

    def _hear(self, *_progress: int) -> None:
        self._heard_at, self._probed_at = time.monotonic(), None

    def _compare(self, head: CID | None) -> bool:
        """Set `arrived_step`, and return whether the remote has steps that a rewind of this run has abandoned."""
        database = context_of(self._store).database
        if not (tip := self._read_tip()):
            if self.arrived_step >= 0:  # a push would start a new remote, perhaps on the local disk
                raise StorageError(f"{self._where} no longer has {self._ref!r}; is its file system mounted?")
            return False
        if database.has(tip):
            theirs, ours = Node(database, tip), head and Node(database, Link.of(head))
            shared = shared_length(theirs, ours, lambda each: each.link) if ours else 0
            abandoned = [
                Node(database, link)
                for key, link in database.records(refs.read_roots).items()
                if (shared and key.startswith(refs.HEAD_PREFIX)) or is_own_branch(self._run, refs.root_name(key))
            ]
            if shared > theirs.height or any(is_on_line(theirs, each) for each in abandoned):
                self.arrived_step = at_height(theirs, shared - 1).step if shared else -1
                return shared <= theirs.height
        raise ConflictError(
            f"{self._where} has another history under {self._ref!r}; pull it to continue it, or choose another name"
        )

    def _push_until_closed(self) -> None:
        while True:
            now, (least, most) = time.monotonic(), PAUSE_SECONDS
            with suppress(Empty):
                pause = self._retry_at - now if self._retry_at else min(max((now - self._started) / 20, least), most)
                self._wakes.get(timeout=max(pause, 0))
            while not self._wakes.empty():
                self._wakes.get()
            if self._is_closed:
                return
            if self._pending and time.monotonic() >= self._retry_at:
                self._attempt()

    def _attempt(self) -> None:
        with self._monitor:
            ref, version = next(iter(self._pending.items()))
        error, reached_at = None, math.inf
        try:
            force = self._compare(version) if ref == self._ref else bool(self._read_tip())
            self._is_sending, reached_at = True, time.monotonic()
            self._store.push(self._address, version, to=ref, force=force and ref == self._ref, progress=self._hear)
            step = Node(context_of(self._store).database, Link.of(version)).step
        except Exception as failure:
            error = failure
        with self._monitor:
            self._is_sending, self._attempts, self._error = False, self._attempts + 1, error
            if (newest := self._pending.pop(ref)) != version or error:  # to the end, so that the refs take turns
                self._pending[ref] = newest
            if error:
                self._note_failure(max(time.monotonic() - reached_at, 0))
            else:
                self.arrived_step = step if ref == self._ref else self.arrived_step
                self._note_success()
            self._monitor.notify_all()
        if not error and self._pending.keys() - {ref}:
            self.wake()

    def _note_failure(self, wasted_seconds: float) -> None:
        now, (least, most) = time.monotonic(), RETRY_SECONDS
        self._failing_since = self._failing_since or now
        failing = now - self._failing_since
        if failing >= FAILING_SECONDS and not self._is_down:
            self._is_down = True
            self._warn(f"cannot push {self._ref!r}: {self._error}. Training goes on, and the push is tried again")
        self._retry_at = now + max(min(failing / 2, most), least, 4 * min(wasted_seconds, most) * self._is_down)

    def _note_success(self) -> None:
        self._hear()
        self._report_given_up()
        if self._is_down:
            self._warn(f"{self._where} is back, and has {self._ref!r} up to step {self.arrived_step}")
        self._is_down, self._failing_since, self._retry_at, self._losses = False, None, 0.0, 0

    def _report_given_up(self) -> None:
        merged: list[tuple[int, int]] = []
        for first, last in sorted(self._given_up):
            merged.append((merged.pop()[0] if merged and merged[-1][1] + 1 >= first else first, last))
        self._given_up = []
        if merged:
            steps = ", ".join(f"{first} to {last}" if first < last else str(first) for first, last in merged)
            self._warn(
                f"to stay within max_bytes, {self._ref!r} has given up steps {steps} before they reached "
                f"{self._where}. Only their fingerprints are kept"
            )
