"""A handle on a store's blocks and records."""

import sys
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import lmdb

from gradstore.blocks import environment
from gradstore.blocks.records import Records, keys_under, seal
from gradstore.errors import CorruptError, FormatVersionError, LimitError, StorageError
from gradstore.ipld import dagcbor
from gradstore.ipld.link import MAX_BLOCK_BYTES, Link
from gradstore.runtime.cache import Cache
from gradstore.runtime.memory import unmap_file_pages

T = TypeVar("T")

FORMAT = 1

_FORMAT_KEY = b"format"
_BLOCK_PREFIX = b"b"
_UNMAP_BYTES = 1 << 16
_PARSED_BYTES = 16 << 20
_RESIDENT_BYTES = 32 << 20


def _key(binary: bytes) -> bytes:
    # Reversed, so that the CIDs with a given ending, which is how people shorten them, lie together.
    return _BLOCK_PREFIX + binary[::-1]


def _find(txn: lmdb.Transaction, link: Link) -> memoryview:
    block = cast("memoryview | None", txn.get(_key(link.binary)))
    if block is None or len(block) > MAX_BLOCK_BYTES:
        raise CorruptError(f"block {link} is {'missing' if block is None else 'damaged: it is too long'}")
    return block


def _pair_matches(links: Sequence[Link], blocks: list[memoryview]) -> bool:
    if len(links) != 2 or "numba" not in sys.modules:  # not worth loading it for
        return False
    from gradstore.blocks import sha256_pair

    return sha256_pair.AVAILABLE and sha256_pair.sha256_pair(*blocks) == (links[0].digest, links[1].digest)


class Database:
    """Reads blocks, checking each against its link. Write through a `Batch`."""

    def __init__(self, folder: Path, writable: bool) -> None:
        self.folder = folder
        self.writable = writable
        self.parsed: Cache[Any] = Cache(_PARSED_BYTES)
        """What higher layers have made of blocks that many versions share, by those blocks' links."""
        self._bytes_read = 0
        initial = {_FORMAT_KEY: seal(_FORMAT_KEY, b"gradstore %d" % FORMAT)}
        self._environment = environment.attach(folder, initial if writable else None)
        self._attached = weakref.finalize(self, environment.abandoned.append, self._environment)
        self._attached.atexit = False
        try:
            self._check_format()
            if writable and not self._environment.writable:
                raise StorageError(f"the store at {folder} is read-only; open it with mode='r'")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._attached.detach():
            environment.detach(self._environment)

    def transact(self, work: Callable[[lmdb.Transaction], T], write: bool = False, durable: bool = False) -> T:
        if not self._attached.alive:
            raise environment.closed(self.folder)
        return self._environment.transact(work, write, durable)

    def write(self, blocks: Sequence[tuple[Link, bytes]], update: Callable[[Records], None] | None = None) -> None:
        """Add blocks and update records, in one transaction. With an update, it and all before it are on disk."""

        def work(txn: lmdb.Transaction) -> None:
            if update:
                update(Records(txn))
            for link, data in blocks:
                if len(data) > MAX_BLOCK_BYTES:
                    raise LimitError(f"a block of {len(data)} bytes is over the limit of {MAX_BLOCK_BYTES}")
                key = _key(link.binary)
                if not txn.put(key, data, overwrite=False) and bytes(txn.get(key, b"")[: len(data) + 1]) != data:
                    txn.put(key, data)  # mends a damaged copy, which the new version would otherwise inherit

        self.transact(work, write=True, durable=update is not None)

    def records(self, work: Callable[[Records], T]) -> T:
        """Run `work` on one consistent view of the records."""
        return self.transact(lambda txn: work(Records(txn)))

    def get(self, link: Link) -> bytes:
        return self.borrow([link], lambda blocks: bytes(blocks[0]))

    def borrow(self, links: Sequence[Link], use: Callable[[list[memoryview]], T]) -> T:
        """Call `use` with blocks where they lie, without a copy; it must keep no view. Two are checked fastest."""

        def work(txn: lmdb.Transaction) -> T:
            blocks = [_find(txn, link) for link in links]
            if not _pair_matches(links, blocks):
                for link, block in zip(links, blocks, strict=True):
                    if not link.matches(block):
                        raise CorruptError(f"block {link} is damaged: its bytes do not match its CID")
            result = use(blocks)
            for block in blocks:
                self._bytes_read += len(block)
                if self._bytes_read > _RESIDENT_BYTES and len(block) >= _UNMAP_BYTES:
                    unmap_file_pages(block)  # or reading a large store would look like a leak
            return result

        return self.transact(work)

    def node(self, link: Link) -> Any:
        return dagcbor.decode_own(self.get(link))

    def size(self, link: Link) -> int | None:
        """The length of a block, or None if it is not here."""
        return self.transact(lambda txn: None if (data := txn.get(_key(link.binary))) is None else len(data))

    def ending_in(self, ending: bytes) -> list[Link]:
        """The links of all blocks whose binary CID ends so."""
        return self.transact(lambda txn: [Link(key[:0:-1]) for key in keys_under(txn, _key(ending))])

    def disk_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.folder.glob("*.mdb"))

    def _check_format(self) -> None:
        name, _, number = (self.records(lambda records: records.get(_FORMAT_KEY)) or b"").partition(b" ")
        if name != b"gradstore" or not number.isdigit():
            raise CorruptError(f"{self.folder} has no format record: it is damaged, or another program's database")
        if int(number) > FORMAT:
            raise FormatVersionError(
                f"the store at {self.folder} has format {int(number)}, and this release reads up to {FORMAT}; "
                "upgrade gradstore"
            )
