"""The mark phase of gc: find every version and block that is reachable from some versions."""

import time
from collections.abc import Collection, Iterable

from gradstore.blocks.database import Database
from gradstore.blocks.lmdb.local import LocalDatabase
from gradstore.errors import CorruptError, LimitError, NotFoundError
from gradstore.history.node import Node, node_or_outline
from gradstore.history.walk import BlockSet
from gradstore.ipld.link import Link

TRANSACTION_SECONDS = 0.05  # a long read transaction stops writers from reusing freed pages


class Marker:
    """An incremental mark phase. Queue versions with `add`, then call `advance` or `finish`."""

    def __init__(self, database: Database) -> None:
        self._database, self._blocks = database, BlockSet()
        self.as_expired: Collection[Link] = ()
        """Versions to treat as expired although they are not, for a dry run."""
        self.live = self._blocks.blocks
        """All marked blocks, including version nodes."""
        self.versions: set[Link] = set()
        self.outlines: set[Link] = set()
        """The members of `versions` that a partial history leaves out."""
        self.skipped_to: set[Link] = set()
        """Versions that are reachable only by skip links across a gap in the history. Only their outlines are live."""
        self._pending: list[Link] = []
        self._skip_targets: set[Link] = set()

    def add(self, versions: Iterable[Link]) -> None:
        """A version that is already marked is visited again, because a put or pull may have restored its payload."""
        self._pending += (fresh := set(versions))
        self.versions |= fresh

    def finish(self, ignore_damage: bool = False) -> None:
        while self._pending or self._skip_targets:
            try:
                self._database.read(self.advance)
            except (CorruptError, LimitError):
                if not ignore_damage:
                    raise

    def advance(self, view: Database, seconds: float = TRANSACTION_SECONDS) -> bool:
        """Mark for about `seconds`, and return whether marking is complete."""
        end = time.monotonic() + seconds
        while self._pending and time.monotonic() < end:
            self.live.add(link := self._pending.pop())
            if (node := self._visit(view, link)).is_outline:
                self.outlines.add(link)
            else:
                self.add(parent for parent in node.parents if parent not in self.versions)
                self._blocks.add(node, with_payload=link not in self.as_expired and not node.is_expired())
        while self._skip_targets and time.monotonic() < end:
            if (link := self._skip_targets.pop()) not in self.versions and link not in self.skipped_to:
                self.skipped_to.add(link)
                self._visit(view, link)
        return not self._pending and not self._skip_targets

    def _visit(self, view: Database, link: Link) -> Node:
        self._skip_targets.discard(link)
        try:
            node = node_or_outline(view, link)
        except NotFoundError as error:
            raise CorruptError(str(error)) from None
        if node.parents:
            self._skip_targets.add(node.skip_target())
        return node


def estimate_freed(
    database: LocalDatabase, roots: Iterable[Link], dropped: Iterable[Link] = (), expired: Collection[Link] = ()
) -> tuple[int, int]:
    """How many more versions and bytes a gc would free with `roots` kept, `dropped` gone and `expired` expired.

    Damaged blocks are ignored, since dropping a history is one way to get rid of damage.
    """
    marker = Marker(database)
    marker.as_expired = expired
    marker.add(roots)
    marker.finish(ignore_damage=True)
    kept, kept_versions = set(marker.live), len(marker.versions - marker.outlines)
    marker.as_expired = ()
    marker.add([*dropped, *expired])
    marker.finish(ignore_damage=True)
    freed = marker.live - kept
    database.check_pages()
    freed_bytes = database.sizes(lambda blocks: sum(size for link, size in blocks if link in freed))
    return len(marker.versions - marker.outlines) - kept_versions, freed_bytes


def versions_among(database: Database, links: Iterable[Link]) -> dict[Link, list[Link] | None]:
    """Map each of `links` that is a version to its parents. An unreadable node may be a version, and maps to None."""
    found: dict[Link, list[Link] | None] = {}
    for link in links:
        try:
            if link.is_node and b"gradstore" in database.get(link):
                found[link] = Node(database, link).parents
        except CorruptError:
            found[link] = None
        except NotFoundError:  # not a version, just a list that contains the word "gradstore"
            continue
    return found
