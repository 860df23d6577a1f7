"""What every reader works with: blocks under their links, and records, be they in LMDB, a bucket, IPFS or a CAR."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from gradstore.errors import CorruptError, FormatVersionError
from gradstore.ipld import dagcbor
from gradstore.ipld.link import Block, Link
from gradstore.runtime.cache import Cache

T = TypeVar("T")

FORMAT = 2
DAMAGED = "damaged: its bytes do not match its CID"

_PARSED_BYTES = 16 << 20


class BadBlockError(CorruptError):
    """Its arguments are the block's link, and what is wrong with it."""

    def __str__(self) -> str:
        return "block {} is {}".format(*self.args)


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
    """Reads blocks, checking each against its link."""

    waits = False
    """Whether reading a block may wait for a network."""

    def __init__(self, where: str) -> None:
        self.where = where
        self.parsed: Cache[Any] = Cache(_PARSED_BYTES)
        """What higher layers have made of blocks that many versions share, by those blocks' links."""

    @abstractmethod
    def borrow(self, links: Sequence[Link], use: Callable[[list[memoryview]], T]) -> T:
        """Call `use` with blocks where they lie, without a copy; it must keep no view."""

    @abstractmethod
    def size(self, link: Link) -> int | None:
        """The length of a block, or None if it is not here."""

    @abstractmethod
    def records(self, work: Callable[[RecordReader], T]) -> T:
        """Run `work` on one consistent view of the records."""

    def get(self, link: Link) -> bytes:
        return self.borrow([link], lambda blocks: bytes(blocks[0]))

    def node(self, link: Link) -> Any:
        return dagcbor.decode_own(self.get(link))

    def has(self, link: Link) -> bool:
        return self.size(link) is not None

    def fetch(self, links: Iterable[Link]) -> Iterator[Block]:
        """Many blocks, in whatever order is fastest."""
        return ((link, self.get(link)) for link in links)

    def read(self, work: Callable[["Database"], T]) -> T:
        """Run `work` on a view that no gc can change."""
        return work(self)

    def sweeps(self) -> int:
        """A number that changes whenever blocks are deleted."""
        return 0

    def ending_in(self, ending: bytes) -> list[Link]:
        """The links of the nodes whose binary CID ends so, as far as they can be listed."""
        return []

    def faults(self) -> list[str]:
        """What is wrong, apart from blocks."""
        return []

    def disk_bytes(self) -> int:
        """What it takes on this machine."""
        return 0

    def close(self) -> None:
        self.parsed.clear()
