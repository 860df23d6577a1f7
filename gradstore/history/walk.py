"""Find every version that some versions descend from."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from gradstore.blocks.database import Database
from gradstore.errors import CorruptError, InvalidInputError, NotFoundError
from gradstore.history.node import node_or_outline
from gradstore.ipld.link import Link

Progress = Callable[[int, int], None]
"""Called with how much is done, and how much there is."""


def check_progress(progress: object) -> None:
    if progress and not callable(progress):
        raise InvalidInputError(f"progress must be a function of (done, total), not {progress!r:.40}")


def reachable(
    database: Database, starts: Iterable[Link], unreadable: Callable[[Link, Exception], None] | None = None
) -> list[Link]:
    """`starts` and all their ancestors that are here, lowest first.

    With `unreadable`, a damaged node is reported to that, and skip links carry the walk past it.
    """
    heights: dict[Link, int] = {}
    pending = list(dict.fromkeys(starts))
    seen = set(pending)
    while pending:
        link = pending.pop()
        try:
            node = node_or_outline(database, link)
        except (CorruptError, NotFoundError) as error:
            if not unreadable:
                raise
            unreadable(link, error)
            continue
        if not node.is_outline:
            heights[link] = node.height
        for ancestor in node.leads_to():
            if ancestor not in seen:
                seen.add(ancestor)
                pending.append(ancestor)
    return sorted(heights, key=heights.__getitem__)


def children_first(versions: Mapping[Link, Sequence[Link] | None]) -> list[Link]:
    """Heights would not do, since a later parent may be higher than its child."""
    children = Counter(parent for parents in versions.values() for parent in parents or ())
    order = [link for link in versions if not children[link]]
    for link in order:
        for parent in versions[link] or ():
            children[parent] -= 1
            if not children[parent] and parent in versions:
                order.append(parent)
    return order
