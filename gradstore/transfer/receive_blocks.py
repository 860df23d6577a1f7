"""Validate incoming blocks and write them to a store. They stay invisible until `commit_versions` runs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from gradstore.blocks.database import BadBlockError, Database, RecordReader, check_size
from gradstore.blocks.lmdb.batch import Batch
from gradstore.blocks.lmdb.local import LocalDatabase
from gradstore.errors import CorruptError, NotFoundError
from gradstore.history.version_records import EXPIRED
from gradstore.ipld import dagcbor
from gradstore.ipld.link import Link
from gradstore.runtime.cache import Cache
from gradstore.runtime.forks import no_fork
from gradstore.transfer.report import Totals

T = TypeVar("T")

COMMIT_BYTES = 32 << 20
_RECENT_BYTES = 64 << 20


class MissingPrerequisiteError(NotFoundError):
    """The store lacks something that an export with `since` assumed it has."""


def decode_untrusted(link: Link, data: bytes | memoryview) -> Any:
    """Decode an incoming node strictly. Readers of stored nodes assume canonical DAG-CBOR, so it is enforced here."""
    try:
        return dagcbor.decode(bytes(data))
    except CorruptError as error:
        raise BadBlockError(link, str(error)) from None


class Receiver(Database):
    """The union of `store` and `source`. Reading a node that only `source` has also copies it into the store."""

    def __init__(self, store: LocalDatabase, source: Database, batch: Batch, totals: Totals) -> None:
        super().__init__(store.where)
        self.store, self.source, self.totals, self._batch = store, source, totals, batch
        self.versions: dict[Link, bytes] = {}
        """Version nodes wait here for the final transaction, because a version in a store must have all its blocks."""
        self.sweeps_before = store.sweeps()
        self.required: list[Link] = []
        self._added: set[Link] = set()
        self._recent_nodes: Cache[bytes] = Cache(_RECENT_BYTES)

    def add(self, link: Link, data: bytes | memoryview) -> None:
        """Accept a block that the caller has checked against `link`."""
        check_size(link, data)
        if link.is_node:
            if type(node := decode_untrusted(link, data := bytes(data))) is dict and "gradstore" in node:
                self.versions[link] = data
                return
            self._recent_nodes.add(link, data, len(data))
        if link not in self._added:
            self._added.add(link)
            self.totals.add_blocks([] if self.store.has(link) else [len(data)])
            self._batch.add(link, data)  # even if the store has the block, since that repairs a damaged copy

    def lacks(self, link: Link) -> bool:
        return link not in self._added and not self.store.has(link)

    def flush(self) -> None:
        self._batch.flush()

    def source_has_payload(self, version: Link) -> bool:
        return not self.source.records(lambda records: EXPIRED.get(records, version))

    def check_required(self, versions: Iterable[Link]) -> None:
        """Check that the store has the versions that a manifest requires."""
        self.required = list(versions)
        if missing := next((link for link in self.required if not self.store.has(link)), None):
            raise MissingPrerequisiteError(
                f"{self.source.where} holds only what is new since version {missing}, which {self.where} lacks; "
                "import that version first"
            )

    def borrow(self, links: Sequence[Link], use: Callable[[list[memoryview]], T]) -> T:
        return use([memoryview(self._block(link)) for link in links])

    def size(self, link: Link) -> int | None:
        return len(self.versions[link]) if link in self.versions else self.store.size(link)

    def records(self, work: Callable[[RecordReader], T]) -> T:
        return self.source.records(lambda theirs: self.store.records(lambda ours: work(_RecordUnion(theirs, ours))))

    def _block(self, link: Link) -> bytes:
        if data := self.versions.get(link) or self._recent_nodes.get(link):
            return data
        with suppress(BadBlockError):
            return self.store.get(link)
        self.add(link, data := self.source.get(link))
        return data


@dataclass(frozen=True, slots=True)
class _RecordUnion:
    """The records of both sides. That is meaningful only for outlines, which are all that a walk reads."""

    theirs: RecordReader
    ours: RecordReader

    def get(self, key: bytes) -> bytes | None:
        return self.theirs.get(key) or self.ours.get(key)

    def keys(self, prefix: bytes) -> list[bytes]:
        return self.theirs.keys(prefix) + self.ours.keys(prefix)

    def may_hold(self, prefix: bytes) -> bool:
        return self.theirs.may_hold(prefix) or self.ours.may_hold(prefix)


@contextmanager
def receiving(store: LocalDatabase, source: Database, totals: Totals) -> Iterator[Receiver]:
    with no_fork(), Batch(store, True, COMMIT_BYTES) as batch:
        try:
            yield Receiver(store, source, batch, totals)
        except BaseException as error:
            with suppress(Exception):  # keep the blocks received so far, so that a retry need not fetch them
                batch.flush()
            if isinstance(error, NotFoundError) and not isinstance(error, MissingPrerequisiteError):
                # A link that should point at a version does not. That is the source's fault, not the caller's.
                raise CorruptError(f"{source.where} does not hold a valid history: {error}") from None
            raise
