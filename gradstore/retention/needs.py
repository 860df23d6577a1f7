"""Which payloads the refs and heads need. Each needs those of its whole history, but for what its policy lets go."""

from collections.abc import Iterator
from typing import NamedTuple

from gradstore.blocks.database import Database
from gradstore.blocks.records import Records
from gradstore.history import refs
from gradstore.history.node import node_or_outline
from gradstore.ipld.link import LINK_BYTES, Link
from gradstore.runs.attachments import SNAPSHOT, is_recorded


class Policy(NamedTuple):
    """What the last `expire` of a ref or head let go: `edge` and its ancestors, but for every so many steps."""

    edge: Link
    keep_every: int
    """0 for none."""


def read_policy(records: Records, root: bytes) -> Policy | None:
    data = records.get(refs.POLICY_PREFIX + root)
    return Policy(Link(data[:LINK_BYTES]), int.from_bytes(data[LINK_BYTES:], "little")) if data else None


def write_policy(records: Records, root: bytes, policy: Policy) -> None:
    records.put(refs.POLICY_PREFIX + root, policy.edge.binary + policy.keep_every.to_bytes(8, "little"))


class _Facts(NamedTuple):
    parents: tuple[Link, ...]
    step: int
    needs_parent: bool
    is_here: bool = True


class Claim:
    """What some refs or heads need. It only grows."""

    def __init__(self, graph: "Graph", policy: Policy | None) -> None:
        self._graph = graph
        self.needed: set[Link] = set()
        self.old: list[Link] = []
        """The policy's edge and its ancestors."""
        self._seen: set[Link] = set()
        if policy:
            self.old += graph.walk(policy.edge, self._seen)
            for link in self.old:
                if policy.keep_every and graph.facts(link).step % policy.keep_every == 0:
                    self._keep(link, [])

    def extend(self, tip: Link) -> list[Link]:
        """Claim the history of `tip`; it returns the versions that were not needed before."""
        added: list[Link] = []
        for link in self._graph.walk(tip, self._seen):
            self._keep(link, added)
        return added

    def _keep(self, link: Link, added: list[Link]) -> None:
        while link not in self.needed:
            self.needed.add(link)
            added.append(link)
            if (facts := self._graph.facts(link)).needs_parent:
                link = facts.parents[0]


class Graph:
    """The versions, each read once from `database`, which may be changed for a view of it."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._facts: dict[Link, _Facts] = {}

    def facts(self, link: Link) -> _Facts:
        if link not in self._facts:
            node = node_or_outline(self.database, link)
            if node.is_outline:
                return _Facts((), node.step, needs_parent=False, is_here=False)
            # A recorded step without a snapshot is restored from the step before it.
            needs_parent = bool(node.parents) and SNAPSHOT not in node.attachments and is_recorded(node)
            self._facts[link] = _Facts(tuple(node.parents), node.step, needs_parent)
        return self._facts[link]

    def walk(self, start: Link, seen: set[Link]) -> Iterator[Link]:
        """`start` and its ancestors, as far as they are not in `seen`, to which they are added."""
        pending = [start]
        while pending:
            if (link := pending.pop()) not in seen and (facts := self.facts(link)).is_here:
                pending += facts.parents
                seen.add(link)
                yield link
