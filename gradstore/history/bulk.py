"""Read the stored lists of many versions at once. A transaction for each would take longer than the reading."""

from collections.abc import Iterator, Sequence
from typing import Any

from gradstore.blocks.database import Database
from gradstore.errors import CorruptError
from gradstore.history.lists import StoredList
from gradstore.ipld import dagcbor
from gradstore.ipld.link import Link


def items_of(database: Database, fields: Sequence[Any]) -> Iterator[list[Any]]:
    """The items of each list. Most have a single page, and those pages are fetched together."""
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
