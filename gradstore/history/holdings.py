"""The blocks that a version holds: its lists and, unless it has expired, its chunks, its bases and theirs."""

from collections.abc import Iterable

from gradstore.blocks.database import Database
from gradstore.history.lists import StoredList
from gradstore.history.node import Node
from gradstore.history.payload import Entry
from gradstore.ipld.link import Link


class Holdings:
    """Collects them for many versions. Every node on the way is checked against its CID; no payload is read."""

    def __init__(self) -> None:
        self.blocks: set[Link] = set()
        self._bases: set[Link] = set()

    def add(self, node: Node, with_payload: bool) -> list[Link]:
        """It returns the blocks that no earlier version holds, in the order of the tensors."""
        new: list[Link] = []
        for content in node.contents.values():
            self._take(content.payload.links(), new)
            for entry in map(Entry.from_node, content.payload.items()):
                self._take_entry(node.database, entry, with_payload, new)
            self._take(content.links(), new, node.database)
        return new

    def _take_entry(self, database: Database, entry: Entry, with_payload: bool, new: list[Link]) -> None:
        while True:
            if type(entry.chunks) is not list and entry.chunks:
                self._take(StoredList(database, entry.chunks).links(), new, database)
            if not with_payload:
                return
            self._take([chunk.block for chunk in entry.read_chunks(database)], new)
            if not entry.base or entry.base in self._bases:
                return
            self._take([entry.base], new)
            self._bases.add(entry.base)
            entry = Entry.from_node(database.node(entry.base))

    def _take(self, links: Iterable[Link], new: list[Link], check_in: Database | None = None) -> None:
        for link in links:
            if link not in self.blocks:
                self.blocks.add(link)
                new.append(link)
                if check_in:
                    check_in.get(link)
