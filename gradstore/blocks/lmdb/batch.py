"""Write the blocks of one put or pull in the background, so that encoding never waits for the disk."""

from _thread import start_new_thread
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gradstore.blocks.lmdb.leases import Lease
from gradstore.blocks.lmdb.local import LocalDatabase, View
from gradstore.ipld import dagcbor
from gradstore.ipld.link import Block, Link
from gradstore.runtime.forks import no_fork
from gradstore.runtime.mutex import Monitor

MIN_COMMIT_BYTES = 1 << 19
MAX_COMMIT_BYTES = 8 << 20  # LMDB holds a copy of a transaction until it commits
UNLEASED_BYTES = 16 << 20  # a smaller put is seldom met by a gc, and is soon done again


def node_block(node: Any) -> tuple[Link, bytes]:
    data = dagcbor.encode(node)
    return Link.to_node(data), data


class Batch:
    """Use it in a `with` block, inside `no_fork`. Blocks reach the disk early; nothing leads to them until `commit`."""

    def __init__(
        self, database: LocalDatabase, leased_at_once: bool = False, commit_bytes: int = MAX_COMMIT_BYTES
    ) -> None:
        database.check_writable()
        self._database, self._commit_bytes = database, commit_bytes
        self._lease, self._unleased_bytes = Lease(database.folder), 0 if leased_at_once else UNLEASED_BYTES
        self._unleased: list[Link] = []
        self._has_writer = False
        self._monitor = Monitor()  # guards all that follows
        self._queue: deque[Block] = deque()
        self._queued_bytes = 0
        self._closing = self._writer_has_ended = False
        self._error: BaseException | None = None

    def __enter__(self) -> "Batch":
        return self

    def __exit__(self, *_: object) -> None:
        with self._monitor:
            self._queue.clear()
            self._queued_bytes = 0
        try:
            self._stop_writer()
        finally:
            self._lease.end()

    def add(self, link: Link, data: bytes | memoryview) -> Link:
        with self._monitor:
            self._monitor.wait_for(lambda: self._queued_bytes <= 2 * self._commit_bytes or self._error)
            if self._error:
                raise self._error
            self._queue.append((link, data))
            self._queued_bytes += len(data)
            if worth_a_commit := self._queued_bytes >= MIN_COMMIT_BYTES:
                self._monitor.notify_all()
        if worth_a_commit and not self.start_writer():
            self._write_early()
        return link

    def add_node(self, node: Any) -> Link:
        return self.add(*node_block(node))

    def commit(self, update: Callable[[View], None], *last: Block) -> None:
        """Write the `last` blocks and run `update`, both or neither, after all others; wait for the disk."""
        self._stop_writer()
        if self._error:
            raise self._error
        self._database.write([*self._queue, *last], update)

    def flush(self) -> None:
        """Write all that has been added, so that it can be read."""
        self._stop_writer()
        if self._error:
            raise self._error
        self._has_writer = self._closing = self._writer_has_ended = False
        while self._queue:
            self._write_early()

    def start_writer(self) -> bool:
        """Whether the writing thread runs. `add` starts it too, but it starts sooner while the cores are idle."""
        if not self._has_writer:
            with suppress(RuntimeError):  # at exit, or at the process's limit
                start_new_thread(self._write_as_they_come, ())  # a Ctrl-C in `Thread.start` can leave its locks held
                self._has_writer = True
        return self._has_writer

    def _stop_writer(self) -> None:
        with self._monitor:
            self._closing = True
            self._monitor.notify_all()
            self._monitor.wait_for(lambda: self._writer_has_ended or not self._has_writer)

    def _write_as_they_come(self) -> None:
        no_fork.exempt_thread()
        try:
            while self._wait_for_blocks():
                self._write_early()
        except BaseException as error:
            self._error = error
        with self._monitor:
            self._writer_has_ended = True
            self._monitor.notify_all()

    def _wait_for_blocks(self) -> bool:
        """False once `commit` can take the rest along."""
        with self._monitor:
            self._monitor.wait_for(lambda: self._closing or self._queued_bytes >= MIN_COMMIT_BYTES)
            return not self._closing or self._queued_bytes > self._commit_bytes

    def _write_early(self) -> None:
        blocks = self._take()
        self._unleased += [link for link, _ in blocks]
        self._unleased_bytes -= sum(len(data) for _, data in blocks)
        if self._unleased_bytes < 0:
            self._lease.add(self._unleased)
            self._unleased = []
        self._database.write(blocks)

    def _take(self) -> list[Block]:
        blocks = []
        with self._monitor:
            goal = max(self._queued_bytes - self._commit_bytes, 0)
            while self._queue and self._queued_bytes > goal:
                blocks.append(self._queue.popleft())
                self._queued_bytes -= len(blocks[-1][1])
            self._monitor.notify_all()
        return blocks
