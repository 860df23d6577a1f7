"""Find the blocks that versions keep alive: their ancestors, and what each of those holds."""

import time
from collections.abc import Container, Iterable

from gradstore.blocks.database import Database
from gradstore.errors import CorruptError, LimitError, NotFoundError
from gradstore.history.holdings import Holdings
from gradstore.history.node import node_or_outline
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
        self._pending: list[Link] = []

    def add(self, versions: Iterable[Link]) -> None:
        """One that has been marked is looked at again, since it may no longer be expired or absent."""
        self._pending += (fresh := set(versions))
        self.versions |= fresh

    def finish(self, past_damage: bool = False) -> None:
        while self._pending:
            try:
                self._database.read(self.advance)
            except (CorruptError, LimitError):
                if not past_damage:
                    raise

    def advance(self, view: Database, seconds: float = SPELL_SECONDS) -> bool:
        """Mark for a short spell, and tell whether that was all."""
        end = time.monotonic() + seconds
        while self._pending and time.monotonic() < end:
            self.live.add(link := self._pending.pop())
            try:
                node = node_or_outline(view, link)
            except NotFoundError as error:
                raise CorruptError(str(error)) from None
            self.add(ancestor for ancestor in node.leads_to() if ancestor not in self.versions)
            if node.is_outline:
                self.outlines.add(link)
            else:
                self._holdings.add(node, with_payload=link not in self.as_expired and not node.is_expired())
        return not self._pending
