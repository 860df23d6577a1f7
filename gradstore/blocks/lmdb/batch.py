"""Write the blocks of one put or pull in the background, so that encoding never waits for the disk."""

from collections import deque
from collections.abc import Callable
from typing import Any

from gradstore.blocks.lmdb.leases import Lease
from gradstore.blocks.lmdb.local import LocalDatabase, View
from gradstore.ipld import dagcbor
from gradstore.ipld.link import Block, Link
from gradstore.runtime.mutex import Monitor
from gradstore.runtime.threads import submit

MIN_COMMIT_BYTES = 1 << 19
MAX_COMMIT_BYTES = 8 << 20  # LMDB keeps a transaction's pages in memory until it commits
UNLEASED_BYTES = 16 << 20  # a smaller put takes no lease: it rarely overlaps a gc, and is cheap to repeat


def node_block(node: Any) -> tuple[Link, bytes]:
    data = dagcbor.encode(node)
    return Link.to_node(data), data


class Batch:
    """Use in a `with` block, inside `no_fork`. Blocks are written early, but are unreachable until `commit`."""

    def __init__(
        self, database: LocalDatabase, leased_at_once: bool = False, commit_bytes: int = MAX_COMMIT_BYTES
    ) -> None:
        database.check_writable()
        self._database, self._commit_bytes = database, commit_bytes
        self._lease, self._unleased_bytes = Lease(database.folder), 0 if leased_at_once else UNLEASED_BYTES
        self._unleased: list[Link] = []
        self._monitor = Monitor()  # guards the fields below
        self._queue: deque[Block] = deque()
        self._queued_bytes = 0
        self._is_writing = False
        self._is_committing = False
        self._error: BaseException | None = None

    def __enter__(self) -> "Batch":
        return self

    def __exit__(self, *_: object) -> None:
        with self._monitor:
            self._queue.clear()
            self._queued_bytes = 0
        try:
            self._monitor.wait_until(lambda: not self._is_writing)
        finally:
            self._lease.end()

    def add(self, link: Link, data: bytes | memoryview) -> Link:
        self._wait_until(lambda: self._queued_bytes <= 2 * self._commit_bytes or not self._is_writing)
        with self._monitor:
            self._queue.append((link, data))
            self._queued_bytes += len(data)
            if self._queued_bytes >= MIN_COMMIT_BYTES and not self._is_writing:
                self._is_writing = submit(self._write_in_background)
                if not self._is_writing:
                    self._write_some()
        return link

    def add_node(self, node: Any) -> Link:
        return self.add(*node_block(node))

    def commit(self, update: Callable[[View], None], *last: Block) -> None:
        """After all other blocks, write the `last` ones and run `update` in one transaction, and wait for the disk."""
        self._is_committing = True
        self._wait_until(lambda: not self._is_writing)
        self._database.write([*self._queue, *last], update)

    def flush(self) -> None:
        """Write every block that has been added, so that it can be read."""
        self._wait_until(lambda: not self._is_writing)
        while self._queue:
            self._write_some()

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        self._monitor.wait_until(is_ready)
        if self._error:
            raise self._error

    def _write_in_background(self) -> None:
        while self._keeps_writing():
            try:
                self._write_some()
            except BaseException as error:
                self._error = error

    def _keeps_writing(self) -> bool:
        """The writer stops when too little is queued, or when the final transaction has room for the rest."""
        with self._monitor:
            least = self._commit_bytes if self._is_committing else MIN_COMMIT_BYTES
            self._is_writing &= self._queued_bytes >= least and not self._error
            self._monitor.notify_all()
            return self._is_writing

    def _write_some(self) -> None:
        blocks = self._take()
        self._unleased += [link for link, _ in blocks]
        self._unleased_bytes -= sum(len(data) for _, data in blocks)
        if self._unleased_bytes < 0:
            self._lease.add(self._unleased)
            self._unleased = []
        self._database.write(blocks)

    def _take(self) -> list[Block]:
        """Remove one transaction's worth of blocks from the queue."""
        blocks = []
        with self._monitor:
            goal = max(self._queued_bytes - self._commit_bytes, 0)
            while self._queue and self._queued_bytes > goal:
                blocks.append(self._queue.popleft())
                self._queued_bytes -= len(blocks[-1][1])
            self._monitor.notify_all()
        return blocks
