"""Store lists of any length in blocks of bounded size.

A stored list is an array of its items, or `{"pages": index}`, where the index is itself a stored list of
`[item count, link]` and each link points to a *page*: a block with an array of items.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, Protocol

from gradstore.blocks.database import Database
from gradstore.errors import CorruptError, LimitError, natural, parsing, typed
from gradstore.ipld import dagcbor
from gradstore.ipld.link import Link

PAGE_BYTES = 1 << 18
INLINE_BYTES = 256
MAX_ITEMS = 1 << 23  # more than the largest value has arrays, or the largest array has chunks
MAX_JOINED_BYTES = 1 << 31
MAX_INDEX_LEVELS = 16


class BlockWriter(Protocol):
    def add(self, link: Link, data: bytes) -> Link: ...


def write_list(batch: BlockWriter, items: list[Any], inline_bytes: int = INLINE_BYTES) -> Any:
    """Return the node field for `items`: the list itself if it encodes to at most `inline_bytes`, else its pages."""
    _check_length(len(items))
    data = dagcbor.encode(items)
    if len(data) <= inline_bytes:
        return items
    index = [[count, batch.add(Link.to_node(page), page)] for count, page in _pages(items, data)]
    return {"pages": write_list(batch, index, inline_bytes)}


def write_bytes(batch: BlockWriter, data: bytes) -> Any:
    """Store `data` as a list of page-sized slices."""
    check_joined_size(len(data))
    return write_list(batch, [data[at : at + PAGE_BYTES] for at in range(0, len(data), PAGE_BYTES)])


def _check_length(count: int) -> None:
    if count > MAX_ITEMS:
        raise LimitError(f"a stored list declares {count} items, over the limit of {MAX_ITEMS}")


def check_joined_size(size: int) -> None:
    if size > MAX_JOINED_BYTES:
        raise LimitError(
            f"a value's strings, bytes and numbers take {size} bytes, over the limit of {MAX_JOINED_BYTES}"
        )


def _pages(items: list[Any], data: bytes) -> Iterator[tuple[int, bytes]]:
    if len(data) <= PAGE_BYTES or len(items) == 1:
        yield len(items), data
        return
    count = max(len(items) * PAGE_BYTES * 7 // 8 // len(data), 1)
    for start in range(0, len(items), count):
        part = items[start : start + count]
        yield from _pages(part, dagcbor.encode(part))


class StoredList:
    """Reads a stored list, loading each page on first use.

    A forged index can name one page many times to declare a huge list, so pages are cached by link and held only once.
    """

    def __init__(self, database: Database, field: Any, level: int = 0) -> None:
        self._database = database
        self._inline: list[Any] = []
        self._pages: dict[Link, list[Any]] = {}
        self._links: list[Link] = []
        self._index: StoredList | None = None
        if type(field) is list:
            self._inline, self._starts = field, [0, len(field)]
            return
        with parsing("a paged list"):
            if level == MAX_INDEX_LEVELS:
                raise ValueError("its index has too many levels")
            self._index = StoredList(database, field["pages"], level + 1)
            index = self._index.items()
            self._links = [typed(link, Link) for _, link in index]
            self._starts = [0, *accumulate(natural(count) for count, _ in index)]
        _check_length(self._starts[-1])

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        page = bisect_right(self._starts, index) - 1
        return self._page(page)[index - self._starts[page]]

    def items(self) -> list[Any]:
        return [item for page in range(len(self._starts) - 1) for item in self._page(page)]

    def joined(self) -> bytes:
        """The bytes that were given to `write_bytes`."""
        with parsing("a list of bytes"):
            check_joined_size(sum(map(len, slices := self.items())))
            return b"".join(slices)

    def links(self) -> list[Link]:
        """The blocks that hold the list."""
        return self._links + (self._index.links() if self._index is not None else [])

    def appended(self, batch: BlockWriter, item: Any) -> Any:
        """The field of a list that shares this one's pages, and has one more for `item`."""
        page = dagcbor.encode([*self._inline, item])
        index = [] if self._index is None else self._index.items()
        return {"pages": write_list(batch, [*index, [len(self._inline) + 1, batch.add(Link.to_node(page), page)]])}

    def _page(self, page: int) -> list[Any]:
        if self._index is None:
            return self._inline
        if (link := self._links[page]) not in self._pages:
            with parsing("a page of a list"):
                self._pages[link] = typed(self._database.node(link), list)
        if len(items := self._pages[link]) != self._starts[page + 1] - self._starts[page]:
            raise CorruptError(f"the page {link} of a list does not have the length that its index declares")
        return items


def read_lists(database: Database, fields: Sequence[Any]) -> Iterator[list[Any]]:
    """Yield the items of many stored lists. Single-page lists share one transaction, which costs more than a page."""
    pages = list(map(_only_page, fields))
    links = [page[1] for page in pages if page]
    blocks = iter(database.borrow(links, lambda found: list(map(bytes, found))) if links else ())
    for field, page in zip(fields, pages, strict=True):
        if not page:
            yield field if type(field) is list else StoredList(database, field).items()
        elif type(items := dagcbor.decode_own(next(blocks))) is list and len(items) == page[0]:
            yield items
        else:
            raise CorruptError(f"block {page[1]} is not the page that its list's index describes")


def _only_page(field: Any) -> list[Any] | None:
    index = field.get("pages") if type(field) is dict else None
    page = index[0] if type(index) is list and len(index) == 1 else None
    return page if type(page) is list and len(page) == 2 and type(page[1]) is Link else None
