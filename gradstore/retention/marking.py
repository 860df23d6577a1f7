"""Find the blocks that versions keep alive: their ancestors, and what each of those holds."""

import time
from collections.abc import Container, Iterable

from gradstore.blocks.database import Database
from gradstore.errors import CorruptError, LimitError, NotFoundError
from gradstore.history.holdings import Holdings
from gradstore.history.node import Node, node_or_outline
from gradstore.ipld.link import Link

SPELL_SECONDS = 0.05  # a transaction that stays open keeps writers from using freed pages again


class Marker:
    """Give it versions with `add`, and then call `finish`."""

    def __init__(self, database: Database, as_expired: Container[Link] = ()) -> None:
        self._database, self._holdings = database, Holdings()
        self.as_expired = as_expired
        """Versions to take for expired, beyond those that are."""
        self.live = self._holdings.blocks
        self.versions: set[Link] = set()
        self.outlines: set[Link] = set()
        """Those of the versions that a partial history leaves out."""
        self.skipped_to: set[Link] = set()
        """Those beyond a gap, to which only skip links lead. Their outlines are all that is needed."""
        self._pending: list[Link] = []
        self._far: set[Link] = set()

    def add(self, versions: Iterable[Link]) -> None:
        """One that has been marked is looked at again, since it may no longer be expired or absent."""
        self._pending += (fresh := set(versions))
        self.versions |= fresh

    def finish(self, past_damage: bool = False) -> None:
        while self._pending or self._far:
            try:
                self._database.read(self.advance)
            except (CorruptError, LimitError):
                if not past_damage:
                    raise

    def advance(self, view: Database, seconds: float = SPELL_SECONDS) -> bool:
        """WeightDigest for a short spell, and tell whether that was all."""
        end = time.monotonic() + seconds
        while self._pending and time.monotonic() < end:
            self.live.add(link := self._pending.pop())
            if (node := self._visit(view, link)).is_outline:
                self.outlines.add(link)
            else:
                self.add(parent for parent in node.parents if parent not in self.versions)
                self._holdings.add(node, with_payload=link not in self.as_expired and not node.is_expired())
        while self._far and time.monotonic() < end:
            if (link := self._far.pop()) not in self.versions and link not in self.skipped_to:
                self.skipped_to.add(link)
                self._visit(view, link)
        return not self._pending and not self._far

    def _visit(self, view: Database, link: Link) -> Node:
        self._far.discard(link)
        try:
            node = node_or_outline(view, link)
        except NotFoundError as error:
            raise CorruptError(str(error)) from None
        if node.parents:
            self._far.add(node.far_link())
        return node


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
