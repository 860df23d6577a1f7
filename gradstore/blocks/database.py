"""`Database`: the read interface to blocks and records, implemented for LMDB, buckets, IPFS and CAR files."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, Protocol, TypeVar

from gradstore.errors import CorruptError, FormatVersionError
from gradstore.ipld import dagcbor
from gradstore.ipld.link import MAX_BLOCK_BYTES, Block, Link
from gradstore.runtime.cache import Cache

T = TypeVar("T")

FORMAT = 2
DAMAGED = "damaged: its bytes do not match its CID"

_PARSED_BYTES = 16 << 20


class BadBlockError(CorruptError):
    """A block is missing or damaged. `args` is the block's link and the problem, such as "missing"."""

    def __str__(self) -> str:
        return "block {} is {}".format(*self.args)


def check_size(link: Link, data: bytes | memoryview) -> None:
    if len(data) > MAX_BLOCK_BYTES:
        raise BadBlockError(link, f"longer than the limit of {MAX_BLOCK_BYTES} bytes")


def verify_block(link: Link, data: memoryview, where: str) -> memoryview:
    """Return a block that was read from `where`, after checking its size and its hash."""
    check_size(link, data)
    if not link.matches(data):
        raise BadBlockError(link, f"{DAMAGED} in {where}")
    return data


def check_format(number: int, *what: object) -> None:
    if number > FORMAT:
        raise FormatVersionError(
            f"{' '.join(map(str, what))} has format {number}, and this release reads up to {FORMAT}; upgrade gradstore"
        )


class RecordReader(Protocol):
    def get(self, key: bytes) -> bytes | None: ...

    def keys(self, prefix: bytes) -> list[bytes]: ...

    def may_hold(self, prefix: bytes) -> bool:
        """False only if no key has that prefix."""


class Database(ABC):
    """Every block that is read is checked against its link. `where` names the database in messages."""

    waits = False
    """Whether reading a block may wait for a network."""

    def __init__(self, where: str) -> None:
        self.where = where
        self.parsed: Cache[Any] = Cache(_PARSED_BYTES)
        """A cache for higher layers, of parsed blocks that many versions share, such as schemas."""

    @abstractmethod
    def borrow(self, links: Sequence[Link], use: Callable[[list[memoryview]], T]) -> T:
        """Call `use` with zero-copy views of the blocks. The views are invalid once `use` returns."""

    @abstractmethod
    def size(self, link: Link) -> int | None:
        """The length of a block, or None if the database lacks it."""

    @abstractmethod
    def records(self, work: Callable[[RecordReader], T]) -> T:
        """Run `work` on a consistent snapshot of the records."""

    def get(self, link: Link) -> bytes:
        return self.borrow([link], lambda blocks: bytes(blocks[0]))

    def node(self, link: Link) -> Any:
        return dagcbor.decode_own(self.get(link))

    def has(self, link: Link) -> bool:
        return self.size(link) is not None

    def fetch(self, links: Iterable[Link]) -> Iterator[Block]:
        """Read many blocks, in whatever order is fastest."""
        return ((link, self.get(link)) for link in links)

    def read(self, work: Callable[["Database"], T]) -> T:
        """Run `work` on a snapshot of the database, which a concurrent gc cannot change."""
        return work(self)

    def sweeps(self) -> int:
        """A counter that increases whenever gc deletes blocks."""
        return 0

    def ending_in(self, ending: bytes) -> list[Link]:
        """The nodes whose binary CID ends in `ending`; none if this kind of database cannot list its blocks."""
        return []

    def faults(self) -> list[str]:
        """Describe any damage outside the blocks, such as in records or indexes."""
        return []

    def disk_bytes(self) -> int:
        """The size of the database's local files."""
        return 0

    def close(self) -> None:
        self.parsed.clear()

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            f"cannot pickle an object that reads from {self.where} on demand; pickle its values, such as "
            "np.asarray(history), or pass the Store and make the object in the worker"
        )
