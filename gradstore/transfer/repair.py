"""`Store.pull(repair=True)`: replace damaged and missing blocks with intact copies from elsewhere. No ref moves."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from gradstore.blocks.database import BadBlockError, Database, RecordReader
from gradstore.blocks.lmdb.local import LocalDatabase
from gradstore.errors import CorruptError, NotFoundError
from gradstore.history import refs
from gradstore.history.node import Node
from gradstore.history.revisions import Revisions, locate
from gradstore.history.version_records import OUTLINES
from gradstore.history.walk import BlockSet, Progress, reachable
from gradstore.ipld.link import Link
from gradstore.runtime.text import counted
from gradstore.runtime.threads import overlapped
from gradstore.transfer.report import Totals, TransferReport
from gradstore.transfer.selection import expand

T = TypeVar("T")


def repair_blocks(store: LocalDatabase, source: Database, revisions: Revisions, progress: Progress) -> TransferReport:
    repairing, needed = _SelfRepairing(store, source), BlockSet()
    with store.gc_lock():  # blocks that a gc deleted would look lost
        store.check_pages()  # writing to a file with damaged pages could destroy more
        for name in source.records(refs.ref_names):  # a remote can locate only the blocks of refs that it has read
            with suppress(CorruptError):
                refs.find_ref(source, name)
        if revisions is None:
            starts = list(store.records(refs.read_roots).values())
        else:
            starts = [locate(repairing, each) for each in expand(store, revisions)]
        for link in reachable(repairing, starts, lambda *_: None):  # this walk repairs the nodes
            with suppress(BadBlockError, NotFoundError):
                needed.add(node := Node(repairing, link), with_payload=not node.is_expired())
        bad = []
        for done, link in enumerate(blocks := sorted(needed.blocks - repairing.lost), 1):
            try:
                store.borrow([link], len)
            except BadBlockError:
                bad.append(link)
            progress(done, len(blocks))
        for link, data in zip(bad, overlapped(repairing.fetch_copy, bad), strict=True):
            repairing.replace(link, data)
    if lost := repairing.lost:
        raise CorruptError(
            f"{counted(repairing.totals.blocks, 'block')} repaired, but {source.where} has no intact copy of "
            f"{len(lost):,} more, such as {min(lost)}; `verify` says what is affected"
        )
    return repairing.totals.report()


class _SelfRepairing(Database):
    """A view of `store` that replaces each unreadable block from `source` when it is read."""

    def __init__(self, store: LocalDatabase, source: Database) -> None:
        super().__init__(store.where)
        self._store, self._source, self.totals = store, source, Totals()
        self.lost: set[Link] = set()

    def borrow(self, links: Sequence[Link], use: Callable[[list[memoryview]], T]) -> T:
        while True:
            try:
                return self._store.borrow(links, use)
            except BadBlockError as error:
                link = error.args[0]
                if self.records(partial(OUTLINES.get, version=link)) or not self.replace(link, self.fetch_copy(link)):
                    raise

    def size(self, link: Link) -> int | None:
        return self._store.size(link)

    def records(self, work: Callable[[RecordReader], T]) -> T:
        return self._store.records(work)

    def fetch_copy(self, link: Link) -> bytes | None:
        with suppress(CorruptError):
            return self._source.get(link)
        return None

    def replace(self, link: Link, data: bytes | None) -> bool:
        """Write the copy of a block, or note the block as lost if there is none."""
        if data is None:
            self.lost.add(link)
            return False
        self._store.write([(link, data)], lambda _: None)  # an update, even an empty one, makes the write durable
        self.totals.add_blocks([len(data)])
        return True
