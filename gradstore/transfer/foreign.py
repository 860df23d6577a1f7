"""A store that lies elsewhere, read like any other: each block is fetched when it is needed, checked and cached."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from gradstore.blocks.database import BadBlockError, Database, RecordReader
from gradstore.errors import CorruptError, InvalidInputError
from gradstore.history import refs
from gradstore.history.version_records import EXPIRED, OUTLINES
from gradstore.ipld.link import Link
from gradstore.runtime.cache import Cache
from gradstore.transfer.manifest import Manifest, read_manifest

T = TypeVar("T")

CACHE_BYTES = 256 << 20


class Foreign(Database):
    """It makes up the records that a local store with its refs would have."""

    def __init__(self, where: str) -> None:
        super().__init__(where)
        self.cache: Cache[bytes] = Cache(CACHE_BYTES)
        self._is_closed = False
        self.forget()

    def forget(self) -> None:
        """Drop all that refs have told so far. One may leave out what another has, so a pull takes each on its own."""
        self.heads: list[Link] = []
        self.outlines: dict[Link, bytes] = {}

    @abstractmethod
    def read_block(self, link: Link) -> memoryview:
        """Checked against its link."""

    @abstractmethod
    def tip(self, name: str) -> Link | None: ...

    @abstractmethod
    def names(self) -> list[str]: ...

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
        return work(_Records(self))

    def faults(self) -> list[str]:
        found = []
        for name in self.names():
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


class _Records:
    def __init__(self, store: Foreign) -> None:
        self._store = store

    def get(self, key: bytes) -> bytes | None:
        store, name = self._store, refs.root_name(key)
        if key.startswith(refs.REF_PREFIX):
            return link.binary if (link := store.tip(name)) else None
        if not (link := Link.parse(name)):
            return None
        if key.startswith(OUTLINES.prefix):
            return store.outlines.get(link)
        is_marked = store.is_expired(link) if key.startswith(EXPIRED.prefix) else link in store.heads
        return link.binary if is_marked else None

    def keys(self, prefix: bytes) -> list[bytes]:
        if prefix == refs.REF_PREFIX:
            return [refs.ref_key(name) for name in self._store.names() if not refs.name_problem(name)]
        if prefix == refs.HEAD_PREFIX:
            return list(map(refs.head_key, self._store.heads))
        return list(map(OUTLINES.key, list(self._store.outlines))) if prefix == OUTLINES.prefix else []

    def may_hold(self, prefix: bytes) -> bool:
        return bool(self._store.outlines) if prefix == OUTLINES.prefix else True


class Manifested(Foreign):
    """One whose blocks lie under their links, and whose manifests say the rest."""

    def forget(self) -> None:
        super().forget()
        self._expired: set[Link] = set()
        self.requires: list[Link] = []

    def learn(self, roots: Iterable[Link]) -> Manifest:
        manifest = read_manifest(self, list(roots))
        self.heads += manifest.heads
        self._expired.update(manifest.expired)
        self.requires += manifest.requires
        self.outlines |= {link: bytes(self.read_block(link)) for link in manifest.outlines}
        for link in manifest.outlines:
            self.cache.pop(link)
        return manifest

    def is_expired(self, version: Link) -> bool:
        return version in self._expired

    def borrow(self, links: Sequence[Link], use: Callable[[list[memoryview]], T]) -> T:
        for link in links:
            if link in self.outlines:  # its node is there, but nothing that it leads to
                raise BadBlockError(link, f"left out of {self.where}")
        return super().borrow(links, use)
