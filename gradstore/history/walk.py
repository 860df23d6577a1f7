"""Find every version that some versions descend from."""

from collections.abc import Callable, Iterable

from gradstore.blocks.database import Database
from gradstore.errors import CorruptError, NotFoundError
from gradstore.history.node import Node
from gradstore.ipld.link import Link

Progress = Callable[[int, int], None]
"""Called with the number of versions done, and of all."""


def reachable(
    database: Database, starts: Iterable[Link], unreadable: Callable[[Link, Exception], None] | None = None
) -> list[Link]:
    """`starts` and all their ancestors, lowest first.

    With `unreadable`, a damaged node is reported to that, and skip links carry the walk past it.
    """
    heights: dict[Link, int] = {}
    pending = list(dict.fromkeys(starts))
    seen = set(pending)
    while pending:
        link = pending.pop()
        try:
            node = Node(database, link)
        except (CorruptError, NotFoundError) as error:
            if not unreadable:
                raise
            unreadable(link, error)
            continue
        heights[link] = node.height
        for ancestor in [node.skip, *node.parents] if node.skip else node.parents:
            if ancestor not in seen:
                seen.add(ancestor)
                pending.append(ancestor)
    return sorted(heights, key=heights.__getitem__)
