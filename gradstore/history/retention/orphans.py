"""Tell the versions among blocks to which no ref or head leads."""

from collections.abc import Iterable

from gradstore.blocks.database import Database
from gradstore.errors import CorruptError, NotFoundError
from gradstore.history.node import Node
from gradstore.ipld.link import Link


def versions_among(database: Database, links: Iterable[Link]) -> dict[Link, list[Link] | None]:
    """The parents of each that is a version; None for a node that cannot be read, and so may be one."""
    found: dict[Link, list[Link] | None] = {}
    for link in links:
        try:
            if link.is_node and b"gradstore" in database.get(link):
                found[link] = Node(database, link).parents
        except CorruptError:
            found[link] = None
        except NotFoundError:  # a list that holds that word
            continue
    return found
