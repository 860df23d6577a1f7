"""Walk the DAG: find the ancestors of versions, and the blocks that versions need."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from gradstore.blocks.database import Database
from gradstore.errors import CorruptError, InvalidInputError, NotFoundError
from gradstore.history.lists import StoredList
from gradstore.history.node import Node, node_or_outline
from gradstore.history.payload import Entry
from gradstore.ipld.link import Link

Progress = Callable[[int, int], None]
"""A callback that receives the amount of work done and the total."""


def check_progress(progress: Progress | None) -> Progress:
    """Validate a `progress` argument, and return a callback that can always be called."""
    if progress and not callable(progress):
        raise InvalidInputError(f"progress must be a function of (done, total), not {progress!r:.40}")
    return progress or (lambda done, total: None)


def reachable(
    database: Database, starts: Iterable[Link], unreadable: Callable[[Link, Exception], None] | None = None
) -> list[Link]:
    """`starts` and all their ancestors that the database holds, by increasing height.

    A damaged node raises, unless the callback `unreadable` is given. Then the node is reported to the callback, and
    the walk continues past it along skip links.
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
        for ancestor in node.linked_versions():
            if ancestor not in seen:
                seen.add(ancestor)
                pending.append(ancestor)
    return sorted(heights, key=heights.__getitem__)


def children_first(versions: Mapping[Link, Sequence[Link] | None]) -> list[Link]:
    """Sort versions, given with their parents, topologically. Height is no guide: it counts only first parents."""
    children = Counter(parent for parents in versions.values() for parent in parents or ())
    order = [link for link in versions if not children[link]]
    for link in order:
        for parent in versions[link] or ():
            children[parent] -= 1
            if not children[parent] and parent in versions:
                order.append(parent)
    return order


class BlockSet:
    """The blocks that some versions need: their stored lists and, with payloads, their chunks and chains of bases.

    Every node on the way is read, and so checked against its CID. Chunks are listed but not read.
    """

    def __init__(self) -> None:
        self.blocks: set[Link] = set()
        self._bases: set[Link] = set()

    def add(self, node: Node, with_payload: bool) -> list[Link]:
        """Add a version's blocks. Return those that were not in the set yet, in the order of the tensors."""
        new: list[Link] = []
        for content in node.contents.values():
            self._add_links(content.payload.links(), new)
            for entry in map(Entry.from_node, content.payload.items()):
                self._add_entry(node.database, entry, with_payload, new)
            self._add_links(content.links(), new, node.database)
        return new

    def _add_entry(self, database: Database, entry: Entry, with_payload: bool, new: list[Link]) -> None:
        while True:
            if type(entry.chunks) is not list and entry.chunks:
                self._add_links(StoredList(database, entry.chunks).links(), new, database)
            if not with_payload:
                return
            self._add_links([chunk.block for chunk in entry.read_chunks(database)], new)
            if not entry.base or entry.base in self._bases:
                return
            self._add_links([entry.base], new)
            self._bases.add(entry.base)
            entry = Entry.from_node(database.node(entry.base))

    def _add_links(self, links: Iterable[Link], new: list[Link], check_in: Database | None = None) -> None:
        for link in links:
            if link not in self.blocks:
                self.blocks.add(link)
                new.append(link)
                if check_in:
                    check_in.get(link)
