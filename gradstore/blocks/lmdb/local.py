"""`LocalDatabase`: read and write the blocks and records of a store in a local folder."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeVar, cast

import lmdb

from gradstore.blocks.database import DAMAGED, FORMAT, BadBlockError, Database, check_format
from gradstore.blocks.lmdb import data_file, leases, locks, pages
from gradstore.blocks.lmdb.folder import DATA_FILE, remove_temp_folders, warn_if_networked
from gradstore.blocks.records import Records, first_records, keys_under
from gradstore.errors import CorruptError, InvalidInputError, LimitError, StorageError
from gradstore.ipld.link import LINK_BYTES, MAX_BLOCK_BYTES, Block, Link
from gradstore.runtime.memory import unmap_file_pages

T = TypeVar("T")

FORMAT_KEY = b"format"

_FORMAT_RECORD = b"gradstore %d" % FORMAT
_BLOCK_PREFIX = b"b"
_RESIDENT_BYTES = 32 << 20  # once a handle has read this much, it unmaps each block after use,
_UNMAP_BYTES = 1 << 16  # unless the block is smaller than this


def _key(binary: bytes) -> bytes:
    # People shorten a CID to its suffix. Reversing the CID turns that lookup into a prefix search.
    return _BLOCK_PREFIX + binary[::-1]


def _is_block(key: bytes) -> bool:
    return key.startswith(_BLOCK_PREFIX) and len(key) == len(_BLOCK_PREFIX) + LINK_BYTES


def _find(txn: lmdb.Transaction, link: Link) -> memoryview:
    block = cast("memoryview | None", txn.get(_key(link.binary)))
    if block is None or len(block) > MAX_BLOCK_BYTES:
        raise BadBlockError(link, "missing" if block is None else "damaged: it is too long")
    return block


class LocalDatabase(Database):
    """One handle on a local store. Puts and pulls write their blocks through a `Batch`."""

    def __init__(self, folder: Path, writable: bool, may_create: bool = True) -> None:
        super().__init__(f"the store at {folder}")
        self.folder = folder
        self.writable = writable
        self._bytes_read = 0
        initial = first_records(FORMAT_KEY, _FORMAT_RECORD)
        self._file = data_file.attach(folder, initial if writable and may_create else None)
        self._attached = weakref.finalize(self, data_file.abandoned.append, self._file)
        self._attached.atexit = False
        try:
            self._check_format()
            if writable and not self._file.writable:
                raise StorageError(f"the store at {folder} is read-only; open it with mode='r'")
            warn_if_networked(folder)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._attached.detach():
            data_file.detach(self._file)

    @property
    def file(self) -> data_file.DataFile:
        if not self._attached.alive:
            raise data_file.closed_error(self.folder)
        return self._file

    def transact(self, work: Callable[[lmdb.Transaction], T], write: bool = False, durable: bool = False) -> T:
        return self.file.transact(work, write, durable)

    def check_writable(self, dry_run: bool = False) -> None:
        if not self.writable and not dry_run:
            raise InvalidInputError(f"the store at {self.folder} was opened with mode='r'")

    def read(self, work: Callable[["View"], T]) -> T:
        return self.transact(lambda txn: work(View(self, txn)))

    def change(self, work: Callable[["View"], T]) -> T:
        """Run `work` in a write transaction: atomically, while other writers wait, and synced to disk on return."""
        self.check_writable()
        return self.transact(lambda txn: View(self, txn).apply(work), write=True, durable=True)

    def gc_lock(self) -> AbstractContextManager[bool]:
        """The lock that lets only one gc, rescue or repair run at a time, across processes."""
        return locks.exclusive(self.folder / DATA_FILE)

    def write(self, blocks: Sequence[Block], update: Callable[["View"], None] | None = None) -> None:
        """Add blocks and run `update` in one transaction. With an `update`, this and all earlier writes are synced."""

        def work(txn: lmdb.Transaction) -> None:
            for link, data in blocks:
                if len(data) > MAX_BLOCK_BYTES:
                    raise LimitError(f"a block of {len(data)} bytes is over the limit of {MAX_BLOCK_BYTES}")
                key = _key(link.binary)
                if not txn.put(key, data, overwrite=False) and bytes(txn.get(key, b"")[: len(data) + 1]) != bytes(data):
                    txn.put(key, data)  # replace a damaged copy, which the new version would otherwise inherit
            if update:
                View(self, txn).apply(update)

        self.transact(work, write=True, durable=update is not None)

    def records(self, work: Callable[[Records], T]) -> T:
        return self.transact(lambda txn: work(Records(txn)))

    def borrow(self, links: Sequence[Link], use: Callable[[list[memoryview]], T]) -> T:
        def work(txn: lmdb.Transaction) -> T:
            blocks = mapped = [_find(txn, link) for link in links]
            if not self._file.has_lock_file:  # copy, or a gc and a put could overwrite a block after its check
                blocks = [memoryview(bytes(block)) for block in mapped]
            for link, block in zip(links, blocks, strict=True):
                if not link.matches(block):
                    raise BadBlockError(link, DAMAGED)
            result = use(blocks)
            for block in mapped:
                self._bytes_read += len(block)
                if self._bytes_read > _RESIDENT_BYTES and len(block) >= _UNMAP_BYTES:
                    unmap_file_pages(block)  # otherwise reading a large store looks like a memory leak
            return result

        return self.transact(work)

    def size(self, link: Link) -> int | None:
        return self.transact(lambda txn: None if (data := txn.get(_key(link.binary))) is None else len(data))

    def ending_in(self, ending: bytes) -> list[Link]:
        return self.transact(lambda txn: [Link(key[:0:-1]) for key in keys_under(txn, _key(ending))])

    def sweeps(self) -> int:
        return self.records(lambda records: records.state.sweeps)

    def faults(self) -> list[str]:
        found: list[CorruptError] = []
        for check in (self.check_pages, lambda: found.extend(self.records(Records.faults))):
            try:
                check()
            except CorruptError as error:
                found.append(error)
        return list(dict.fromkeys(map(str, found)))

    def check_pages(self) -> None:
        """Check LMDB's own pages. Damage there can hide keys, or make a write destroy other data."""
        self.transact(lambda _: pages.check_pages(str(self.folder / DATA_FILE)))

    def sizes(self, use: Callable[[Iterator[tuple[Link, int]]], T]) -> T:
        """Call `use` with the link and length of every block, without reading any. Call `check_pages` first."""

        def work(txn: lmdb.Transaction) -> T:
            found = pages.sizes(str(self.folder / DATA_FILE), txn.id())
            return use((Link(key[:0:-1]), size) for key, size in found if _is_block(key))

        return self.transact(work)

    def clear_leftovers(self) -> None:
        """Remove the leases, temporary folders and reader slots of killed processes."""

        def work(_: lmdb.Transaction) -> None:
            leases.remove_abandoned(self.folder)
            with locks.exclusive(self.folder) as is_locked:
                if is_locked:
                    remove_temp_folders(self.folder)

        self.transact(work)
        self._file.free_dead_readers()

    def unmap(self) -> None:
        """Unmap the file, to lower this process's resident size. The next transaction maps it again."""
        self._file.close()

    def disk_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.folder.glob("*.mdb"))

    def used_bytes(self) -> int:
        """What `disk_bytes` would be without the free pages."""
        return pages.used_bytes(self.transact(lambda txn: txn.stat())) + data_file.MAX_READERS * data_file.READER_BYTES

    def _check_format(self) -> None:
        name, _, number = (self.records(lambda records: records.get(FORMAT_KEY)) or b"").partition(b" ")
        if name != b"gradstore" or not number.isdigit():
            raise CorruptError(f"{self.folder} has no format record: it is damaged, or another program's database")
        check_format(int(number), self.where)


class View(LocalDatabase):
    """The database within one open transaction. A view is invalid once its transaction ends."""

    def __init__(self, database: LocalDatabase, txn: lmdb.Transaction) -> None:
        self.__dict__.update(database.__dict__)
        self._txn = txn
        self.txn_records = Records(txn)

    def transact(self, work: Callable[[lmdb.Transaction], T], write: bool = False, durable: bool = False) -> T:
        return work(self._txn)

    def records(self, work: Callable[[Records], T]) -> T:
        return work(self.txn_records)

    def apply(self, change: Callable[["View"], T]) -> T:
        result = change(self)
        self.txn_records.save()
        return result

    def require(self, links: Iterable[Link]) -> None:
        """Raise if a block is missing; the write transaction must then abort."""
        for link in links:
            if self._txn.put(_key(link.binary), b"", overwrite=False):  # unlike `get`, this does not read the block
                raise BadBlockError(link, "missing")

    def upgrade_format(self) -> None:
        """Call this when adding a version, so that older releases refuse the store instead of misreading it."""
        if self.txn_records.get(FORMAT_KEY) != _FORMAT_RECORD:
            self._check_format()  # a later release may have written since this handle was opened
            self.txn_records.put(FORMAT_KEY, _FORMAT_RECORD)

    def delete(self, link: Link) -> bool:
        """Return whether the block existed."""
        return bool(self._txn.delete(_key(link.binary)))


def local(database: Database) -> LocalDatabase:
    """Return `database` after checking that it is a local store, and not a read-only remote or CAR file."""
    if not isinstance(database, LocalDatabase):
        raise InvalidInputError(f"{database.where} can only be read in place; pull from it into a local store")
    return database
