"""Find the blocks that versions keep alive. Every node on the way is checked against its CID; no payload is read.

A version keeps its ancestors and its lists. Unless it has expired it also keeps its chunks, its bases and theirs.
"""

import time
from collections.abc import Container, Iterable

from gradstore.blocks.database import Database, View
from gradstore.errors import CorruptError, LimitError, NotFoundError
from gradstore.history.lists import StoredList
from gradstore.history.node import Node
from gradstore.history.payload import Entry
from gradstore.ipld.link import Link

SPELL_SECONDS = 0.05  # a transaction that stays open keeps writers from using freed pages again


class Marker:
    """Give it versions with `add`, and then call `finish`."""

    def __init__(self, database: Database, as_expired: Container[Link] = ()) -> None:
        self._database = database
        self.as_expired = as_expired
        """Versions to take for expired, beyond those that are."""
        self.live: set[Link] = set()
        self.versions: set[Link] = set()
        self._bases: set[Link] = set()
        self._pending: list[Link] = []

    def add(self, versions: Iterable[Link]) -> None:
        """One that has been marked is looked at again, since it may no longer be expired."""
        self._pending += (fresh := set(versions))
        self.versions |= fresh

    def finish(self, past_damage: bool = False) -> None:
        while self._pending:
            try:
                self._database.read(self.advance)
            except (CorruptError, LimitError):
                if not past_damage:
                    raise

    def advance(self, view: View, seconds: float = SPELL_SECONDS) -> bool:
        """Mark for a short spell, and tell whether that was all."""
        end = time.monotonic() + seconds
        while self._pending and time.monotonic() < end:
            self.live.add(link := self._pending.pop())
            try:
                node = Node(view, link)
            except NotFoundError as error:
                raise CorruptError(str(error)) from None
            ancestors = [node.skip, *node.parents] if node.skip else node.parents
            self.add(ancestor for ancestor in ancestors if ancestor not in self.versions)
            self.mark_contents(node, with_payload=link not in self.as_expired and not node.is_expired())
        return not self._pending

    def mark_contents(self, node: Node, with_payload: bool) -> None:
        for content in node.contents.values():
            self.live.update(content.payload.links())
            for entry in map(Entry.from_node, content.payload.items()):
                self._mark_entry(node.database, entry, with_payload)
            self._mark_nodes(node.database, content.links())

    def _mark_entry(self, database: Database, entry: Entry, with_payload: bool) -> None:
        while True:
            if type(entry.chunks) is not list and entry.chunks:
                self._mark_nodes(database, StoredList(database, entry.chunks).links())
            if not with_payload:
                return
            self.live.update(chunk.block for chunk in entry.read_chunks(database))
            if not entry.base or entry.base in self._bases:
                return
            self.live.add(entry.base)
            self._bases.add(entry.base)
            entry = Entry.from_node(database.node(entry.base))

    def _mark_nodes(self, database: Database, links: list[Link]) -> None:
        for link in links:
            if link not in self.live:
                self.live.add(link)
                database.get(link)
