"""Take blocks from elsewhere into a store, checked and unseen. `landing.py` then makes their history visible."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from gradstore.blocks.database import BadBlockError, Database, RecordReader
from gradstore.blocks.lmdb.batch import Batch
from gradstore.blocks.lmdb.local import LocalDatabase
from gradstore.errors import CorruptError, NotFoundError
from gradstore.history.version_records import EXPIRED
from gradstore.ipld import dagcbor
from gradstore.ipld.link import MAX_BLOCK_BYTES, Link
from gradstore.runtime.cache import Cache
from gradstore.runtime.forks import no_fork
from gradstore.transfer.foreign import Manifested
from gradstore.transfer.report import Tally

T = TypeVar("T")

COMMIT_BYTES = 32 << 20
_RECENT_BYTES = 64 << 20


class _UnmetError(NotFoundError):
    """The store lacks what the sender took it to have."""


def checked_node(link: Link, data: bytes) -> Any:
    """Our readers take the canonical form for granted, so a node from elsewhere is held to it here."""
    try:
        return dagcbor.decode(data)
    except CorruptError as error:
        raise BadBlockError(link, str(error)) from None


class Arrival(Database):
    """The store as it would be with all that `source` has. A node that only `source` has is taken as it is read."""

    def __init__(self, store: LocalDatabase, batch: Batch, tally: Tally) -> None:
        super().__init__(store.where)
        self.store, self.tally, self._batch = store, tally, batch
        self.source: Database = store
        self.versions: dict[Link, bytes] = {}
        """They wait for the last transaction, since a version that is in a store is whole."""
        self.sweeps_before = store.sweeps()
        self._taken: set[Link] = set()
        self._recent: Cache[bytes] = Cache(_RECENT_BYTES)

    def take(self, link: Link, data: bytes | memoryview) -> None:
        """`data` has been checked against `link`."""
        if len(data) > MAX_BLOCK_BYTES:
            raise BadBlockError(link, f"longer than the limit of {MAX_BLOCK_BYTES} bytes")
        if link.is_node:
            if type(node := checked_node(link, data := bytes(data))) is dict and "gradstore" in node:
                self.versions[link] = data
                return
            self._recent.add(link, data, len(data))
        if link not in self._taken:
            self._taken.add(link)
            self.tally.count([] if self.store.has(link) else [len(data)])
            self._batch.add(link, data)  # even so, which mends a damaged copy

    def lacks(self, link: Link) -> bool:
        return link not in self._taken and not self.store.has(link)

    def flush(self) -> None:
        self._batch.flush()

    def borrow(self, links: Sequence[Link], use: Callable[[list[memoryview]], T]) -> T:
        return use([memoryview(self._block(link)) for link in links])

    def size(self, link: Link) -> int | None:
        return len(self.versions[link]) if link in self.versions else self.store.size(link)

    def records(self, work: Callable[[RecordReader], T]) -> T:
        return self.source.records(lambda theirs: self.store.records(lambda ours: work(_Outlines(theirs, ours))))

    @contextmanager
    def trusting_nothing(self) -> Iterator[None]:
        """Here a link that should lead to a version, and does not, is not the caller's mistake."""
        try:
            yield
        except _UnmetError:
            raise
        except NotFoundError as error:
            raise CorruptError(f"{self.source.where} holds no sound history: {error}") from None

    def check_required(self) -> None:
        if lacking := next((link for link in self._requires() if not self.store.has(link)), None):
            raise _UnmetError(
                f"{self.source.where} holds only what is new since version {lacking}, which {self.where} lacks; "
                "import that first"
            )

    def _requires(self) -> list[Link]:
        return self.source.requires if isinstance(self.source, Manifested) else []

    @contextmanager
    def counting_on_store(self) -> Iterator[None]:
        """What `since` left out may have expired here, which is no damage."""
        try:
            yield
        except BadBlockError as error:
            if not self._requires() or not error.args[1].startswith("missing"):
                raise
            raise _UnmetError(
                f"{self.source.where} holds only what is new since version {self._requires()[0]}, and counts on block "
                f"{error.args[0]}, which {self.where} lacks; if that history has expired or is partial there, export "
                "without `since`"
            ) from None

    def has_payload_of(self, version: Link) -> bool:
        """Whether the source does."""
        return not self.source.records(lambda records: EXPIRED.get(records, version))

    def _block(self, link: Link) -> bytes:
        if data := self.versions.get(link) or self._recent.get(link):
            return data
        with suppress(BadBlockError):
            return self.store.get(link)
        self.take(link, data := self.source.get(link))
        return data


class _Outlines:
    """The only records that a walk asks for."""

    def __init__(self, *sides: RecordReader) -> None:
        self._sides = sides

    def get(self, key: bytes) -> bytes | None:
        return next(filter(None, (side.get(key) for side in self._sides)), None)

    def keys(self, prefix: bytes) -> list[bytes]:
        return [key for side in self._sides for key in side.keys(prefix)]

    def may_hold(self, prefix: bytes) -> bool:
        return any(side.may_hold(prefix) for side in self._sides)


@contextmanager
def arriving(store: LocalDatabase, tally: Tally) -> Iterator[Arrival]:
    with no_fork(), Batch(store, True, COMMIT_BYTES) as batch:
        try:
            yield Arrival(store, batch, tally)
        except BaseException:
            with suppress(Exception):  # the next try need not fetch these again
                batch.flush()
            raise
