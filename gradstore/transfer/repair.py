"""Replace a store's damaged and missing blocks with sound copies from elsewhere. No ref moves."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from gradstore.blocks.database import BadBlockError, Database, RecordReader
from gradstore.blocks.lmdb import locks
from gradstore.blocks.lmdb.folder import DATA_FILE
from gradstore.blocks.lmdb.local import LocalDatabase
from gradstore.errors import CorruptError, NotFoundError
from gradstore.history import refs
from gradstore.history.holdings import Holdings
from gradstore.history.node import Node
from gradstore.history.revisions import Revisions, locate
from gradstore.history.version_records import OUTLINES
from gradstore.history.walk import Progress, reachable
from gradstore.ipld.link import Link
from gradstore.runtime.text import counted
from gradstore.runtime.threads import overlapped
from gradstore.transfer.report import Tally
from gradstore.transfer.selection import expanded, ref_at

T = TypeVar("T")


class _Mending(Database):
    """The store, in which a block that cannot be read is replaced on the spot."""

    def __init__(self, store: LocalDatabase, source: Database, tally: Tally) -> None:
        super().__init__(store.where)
        self._store, self._source, self._tally = store, source, tally
        self.lost: set[Link] = set()

    def borrow(self, links: Sequence[Link], use: Callable[[list[memoryview]], T]) -> T:
        while True:
            try:
                return self._store.borrow(links, use)
            except BadBlockError as error:
                link = error.args[0]
                if self.records(partial(OUTLINES.get, version=link)) or not self.mend(*self.copy_of(link)):
                    raise

    def size(self, link: Link) -> int | None:
        return self._store.size(link)

    def records(self, work: Callable[[RecordReader], T]) -> T:
        return self._store.records(work)

    def is_sound(self, link: Link) -> bool:
        with suppress(BadBlockError):
            return self._store.borrow([link], lambda _: True)
        return False

    def copy_of(self, link: Link) -> tuple[Link, bytes | None]:
        with suppress(CorruptError):
            return link, self._source.get(link)
        return link, None

    def mend(self, link: Link, data: bytes | None) -> bool:
        if data is None:
            self.lost.add(link)
            return False
        self._store.write([(link, data)], lambda _: None)
        self._tally.count([len(data)])
        return True


def repair_blocks(
    store: LocalDatabase, source: Database, revisions: Revisions, tally: Tally, progress: Progress
) -> None:
    with locks.exclusive(store.folder / DATA_FILE):  # keeps gc out, or what it deletes would be taken for lost
        store.check_pages()  # writing to a file with damaged pages could destroy more
        _repair(store, source, revisions, tally, progress)


def _repair(store: LocalDatabase, source: Database, revisions: Revisions, tally: Tally, progress: Progress) -> None:
    mending, holdings = _Mending(store, source, tally), Holdings()
    for name in source.records(refs.ref_names):  # a remote knows only the blocks of refs that it has read
        with suppress(CorruptError):
            ref_at(source, name)
    if revisions is None:
        starts = list(store.records(refs.read_roots).values())
    else:
        starts = [locate(mending, each) for each in expanded(store, revisions)]
    for link in reachable(mending, starts, lambda *_: None):
        with suppress(BadBlockError, NotFoundError):
            holdings.add(node := Node(mending, link), with_payload=not node.is_expired())
    bad = []
    for done, link in enumerate(held := sorted(holdings.blocks - mending.lost), 1):
        bad += [] if mending.is_sound(link) else [link]
        progress(done, len(held))
    for link, data in overlapped(mending.copy_of, bad):
        mending.mend(link, data)
    if mending.lost:
        raise CorruptError(
            f"{counted(tally.blocks, 'block')} repaired, but {source.where} has no sound copy of "
            f"{len(mending.lost):,} more, such as {min(mending.lost)}; `verify` says what is affected"
        )
