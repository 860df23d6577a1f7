"""Find the ref of a remote that shares most of a new ref's history, so that those blocks need not travel again."""

from collections import defaultdict
from contextlib import suppress
from operator import attrgetter

from gradstore.blocks.database import Database
from gradstore.errors import CorruptError, NotFoundError
from gradstore.history import refs
from gradstore.history.ancestry import shared_length
from gradstore.history.node import Node
from gradstore.history.revisions import resolve
from gradstore.ipld.link import Link
from gradstore.runtime.lazy import lazy
from gradstore.transfer.remote import Remote

COMPARISONS = 4096  # in one push, or else `FEWEST_COMPARISONS` for each of its refs
FEWEST_COMPARISONS = 8


class Relatives:
    """It takes a remote's ref to be near the local one of that name. Damage in other histories is passed over."""

    def __init__(self, source: Database, remote: Remote, pushed_refs: int) -> None:
        self._source, self._remote = source, remote
        self._most = max(COMPARISONS // pushed_refs, FEWEST_COMPARISONS)
        self._pushed: list[tuple[str, Node]] = []

    def note(self, name: str, tip: Node) -> None:
        """The remote now has this ref."""
        self._pushed.append((name, tip))

    def nearest(self, name: str, tip: Node) -> str | None:
        if not self._pushed and self._source.records(refs.ref_names) in ([], [name]):
            return None
        for other, node in self._pushed:
            self._families[_root(node)].append((other, node))
        self._pushed.clear()
        shared = {}
        for other, node in self._families[_root(tip)][-self._most :]:
            with suppress(CorruptError, NotFoundError):
                shared[other] = shared_length(tip, node, attrgetter("link"))
        return max(shared, key=shared.__getitem__, default=None)

    @lazy
    def _families(self) -> dict[Link, list[tuple[str, Node]]]:
        """The remote's refs, by the version at which their lines begin."""
        families, names = defaultdict(list), []
        with suppress(CorruptError):
            names = self._remote.names()
        for name in sorted(set(names).intersection(self._source.records(refs.ref_names))):
            with suppress(CorruptError, NotFoundError):
                node = resolve(self._source, name)
                families[_root(node)].append((name, node))
        return families


def _root(node: Node) -> Link:
    while node.parents:
        node = node.far()
    return node.link
