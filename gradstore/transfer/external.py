"""Base classes for reading a remote or a CAR file like a local store, and for pushing to a remote."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from gradstore.blocks.database import Database, RecordReader
from gradstore.blocks.remote.reflog import RefUpdate
from gradstore.errors import CorruptError, InvalidInputError
from gradstore.history import refs
from gradstore.history.version_records import EXPIRED, OUTLINES
from gradstore.history.walk import Progress
from gradstore.ipld.link import Link
from gradstore.runtime.cache import Cache
from gradstore.transfer.report import Totals
from gradstore.transfer.selection import Outgoing

T = TypeVar("T")

CACHE_BYTES = 256 << 20
MAX_RACES = 8  # how often a push or pull starts again because others have changed the remote


class ExternalDatabase(Database):
    """A read-only database that is not in LMDB. Blocks are fetched on demand, checked and cached."""

    def __init__(self, where: str) -> None:
        super().__init__(where)
        self.cache: Cache[bytes] = Cache(CACHE_BYTES)
        self._is_closed = False
        self.reset()

    def reset(self) -> None:
        """Forget the refs read so far. Call this for each ref, since one ref may omit versions that another has."""
        self.heads: list[Link] = []
        self.outlines: dict[Link, bytes] = {}

    @abstractmethod
    def read_block(self, link: Link) -> memoryview:
        """Fetch a block and check it against its link, bypassing the cache."""

    @abstractmethod
    def tip(self, name: str) -> Link | None:
        """The version that the ref `name` points at."""

    @abstractmethod
    def ref_names(self) -> list[str]: ...

    @abstractmethod
    def is_expired(self, version: Link) -> bool: ...

    def borrow(self, links: Sequence[Link], use: Callable[[list[memoryview]], T]) -> T:
        self._check_open()
        blocks = []
        for link in links:
            if (block := self.cache.get(link)) is None:
                self.cache.add(link, block := bytes(self.read_block(link)), len(block))
            blocks.append(memoryview(block))
        return use(blocks)

    def records(self, work: Callable[[RecordReader], T]) -> T:
        self._check_open()
        return work(_EmulatedRecords(self))

    def faults(self) -> list[str]:
        found = []
        for name in self.ref_names():
            try:
                self.tip(name)
            except CorruptError as error:
                found.append(str(error))
        return found

    def close(self) -> None:
        super().close()
        self.cache.clear()
        self._is_closed = True

    def _check_open(self) -> None:
        if self._is_closed:
            raise InvalidInputError(f"the handle on {self.where} is closed")


@dataclass(frozen=True, slots=True)
class _EmulatedRecords:
    """The records that a local store with the same refs would have."""

    database: ExternalDatabase

    def get(self, key: bytes) -> bytes | None:
        database, name = self.database, refs.root_name(key)
        if key.startswith(refs.REF_PREFIX):
            return link.binary if (link := database.tip(name)) else None
        if not (link := Link.parse(name)):
            return None
        if key.startswith(OUTLINES.prefix):
            return database.outlines.get(link)
        exists = database.is_expired(link) if key.startswith(EXPIRED.prefix) else link in database.heads
        return link.binary if exists else None

    def keys(self, prefix: bytes) -> list[bytes]:
        if prefix == refs.REF_PREFIX:
            return [refs.ref_key(name) for name in self.database.ref_names() if not refs.name_problem(name)]
        if prefix == refs.HEAD_PREFIX:
            return list(map(refs.head_key, self.database.heads))
        return list(map(OUTLINES.key, list(self.database.outlines))) if prefix == OUTLINES.prefix else []

    def may_hold(self, prefix: bytes) -> bool:
        return prefix != OUTLINES.prefix or bool(self.database.outlines)


@dataclass(frozen=True, slots=True)
class RemoteRef:
    """The current state of a ref on a remote."""

    tip: Link
    outlines: dict[Link, bytes]
    update: RefUpdate


@dataclass(frozen=True, slots=True)
class RefPush:
    """What to send in order to move a remote's ref `name` from `old` to `tip`."""

    source: Database
    name: str
    old: RemoteRef | None
    tip: Link
    outgoing: Outgoing
    """Its `outlines` are all that the ref will have, not only the new ones."""
    expired: set[Link]
    """All versions that the ref will have without their payloads."""
    related_ref: str | None
    """For a new ref: an existing ref of the remote that probably shares most of its history."""


class Remote(ExternalDatabase):
    """A writable remote."""

    waits = True

    @abstractmethod
    def read_ref(self, name: str) -> RemoteRef | None: ...

    @abstractmethod
    def expired_versions(self, ref: RemoteRef) -> set[Link]:
        """The versions in the ref's history that were pushed without their payloads."""

    @abstractmethod
    def send(self, push: RefPush, totals: Totals, progress: Progress) -> bool:
        """Upload the blocks, then move the ref. Return False if another push moved the ref first."""

    @abstractmethod
    def confirm(self, ref: RemoteRef, totals: Totals) -> None:
        """Called instead of `send` if the ref is up to date. It finishes the work of a push that was killed."""

    def tip(self, name: str) -> Link | None:
        return ref.tip if (ref := self.read_ref(name)) else None
