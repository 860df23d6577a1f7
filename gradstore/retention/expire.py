"""`Store.expire`: release the older payloads of a root (a ref or unnamed head). Their blocks stay until a gc.

Every root needs the payloads of its whole history, except those that its own last `expire` released; that is its
*policy*. A version expires only when no root needs it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from gradstore.blocks.database import Database
from gradstore.blocks.lmdb.local import LocalDatabase, View
from gradstore.errors import ConflictError, InvalidInputError
from gradstore.history import refs
from gradstore.history.ancestry import at_height, first_height, is_on_line
from gradstore.history.arguments import checked_count
from gradstore.history.node import MAX_STEP, Node, node_or_outline
from gradstore.history.revisions import Revision, find_root
from gradstore.history.version_records import EXPIRED, notify_budgets
from gradstore.ipld.link import LINK_BYTES, Link
from gradstore.retention.marking import estimate_freed
from gradstore.runs.attachments import is_recorded, is_standalone
from gradstore.runtime.reprs import short_repr

VERSIONS_AT_ONCE = 1000  # per write transaction


@dataclass(frozen=True, slots=True)
class ExpireReport:
    """The result of `Store.expire`."""

    expired: int
    """How many versions this call expired."""
    spared: int
    """How many old versions were kept because other refs or heads need them."""
    spared_for: tuple[str, ...]
    """The refs and heads that need the spared versions."""
    replayed: int
    """How many old versions were kept because restoring a kept step of a recorded run replays them."""
    freed_bytes: int | None = None
    """How many bytes the next gc will free because of this call. Only a dry run sets it, by reading every history."""

    __repr__ = short_repr


def expire(
    database: LocalDatabase, revision: Revision, keep_last: int | None, keep_every: int | None, dry_run: bool
) -> ExpireReport:
    database.check_writable(dry_run)
    last, every = checked_policy(keep_last, keep_every)

    def prepare(view: View) -> _Expiry | None:
        root = find_root(view, revision, "expire")
        view.txn_records.check()  # a ref that damage has hidden would lose the payloads it needs
        tip = Node(view, refs.read_roots(view.txn_records)[root])
        return _Expiry(view, root, tip.link, policy) if (policy := Policy.of(tip, last, every)) else None

    if not (expiry := database.read(prepare)):
        return ExpireReport(0, 0, (), 0, 0 if dry_run else None)
    if dry_run:
        expired = set(expiry.unneeded(expiry.candidates))
        roots = database.records(refs.read_roots).values()
        return expiry.report(expired, estimate_freed(database, roots, expired=expired)[1])
    starts = range(0, len(expiry.candidates) or 1, VERSIONS_AT_ONCE)  # at least one transaction, to store the policy
    return expiry.report({link for start in starts for link in database.change(partial(expiry.apply, start))}, None)


def checked_policy(keep_last: int | None, keep_every: int | None) -> tuple[int, int]:
    """The arguments of `expire` with their defaults. A `keep_every` of 0 keeps no step."""
    if keep_last is None and keep_every is None:
        raise InvalidInputError("say what to keep: give keep_last, keep_every or both")
    last = checked_count("keep_last", 1 if keep_last is None else keep_last, 0, MAX_STEP) or 0
    return last, checked_count("keep_every", keep_every, 1, MAX_STEP) or 0


class Policy(NamedTuple):
    """Releases `newest` and its ancestors, except the steps that are multiples of `keep_every` (unless that is 0)."""

    newest: Link
    keep_every: int

    @staticmethod
    def of(tip: Node, last: int, every: int) -> "Policy | None":
        """None if the history is no longer than `last`."""
        if last > tip.height - first_height(tip):
            return None
        return Policy(at_height(tip, tip.height - last).link, every)

    def to_bytes(self) -> bytes:
        return self.newest.binary + self.keep_every.to_bytes(8, "little")

    @staticmethod
    def from_bytes(data: bytes | None) -> "Policy | None":
        return Policy(Link(data[:LINK_BYTES]), int.from_bytes(data[LINK_BYTES:], "little")) if data else None

    def keeps(self, step: int) -> bool:
        return bool(self.keep_every) and step % self.keep_every == 0


class _Vertex(NamedTuple):
    parents: list[Link]
    step: int
    needs_parent: bool
    """True for a recorded step whose state or taped gradients are rebuilt from the state of the step before."""


class _Graph:
    """Caches the shape of the DAG across transactions. `view` must be set to the current transaction."""

    def __init__(self, view: Database) -> None:
        self.view = view
        self.vertices: dict[Link, _Vertex] = {}

    def vertex(self, link: Link) -> _Vertex | None:
        """None for a version that a partial history leaves out. That is not cached, since a pull can change it."""
        if link not in self.vertices and not (node := node_or_outline(self.view, link)).is_outline:
            needs_parent = bool(node.parents) and not is_standalone(node) and is_recorded(node)
            self.vertices[link] = _Vertex(node.parents, node.step, needs_parent)
        return self.vertices.get(link)

    def walk(self, start: Link, seen: set[Link]) -> Iterator[Link]:
        """Yield `start` and its ancestors, stopping at versions in `seen`, and add them to `seen`."""
        pending = [start]
        while pending:
            if (link := pending.pop()) not in seen and (vertex := self.vertex(link)):
                pending += vertex.parents
                seen.add(link)
                yield link


class Needs:
    """The versions whose payloads are needed by the roots that share one policy. The set only grows."""

    def __init__(self, graph: _Graph, policy: Policy | None) -> None:
        self._graph, self._policy, self._seen = graph, policy, set[Link]()
        self.versions: set[Link] = set()
        self.old = list(graph.walk(policy.newest, self._seen)) if policy else []
        """The versions that the policy covers, newest first."""
        for link in self.old:
            if policy and policy.keeps(graph.vertices[link].step):
                self._need(link)

    @staticmethod
    def of(tip: Node, policy: Policy | None) -> "Needs":
        """The needs of a single history."""
        (needs := Needs(_Graph(tip.database), policy)).add_root(tip.link)
        return needs

    def add_root(self, tip: Link) -> list[Link]:
        """Add the history of `tip`, and return the versions that were not needed before."""
        return [added for link in self._graph.walk(tip, self._seen) for added in self._need(link)]

    def released(self) -> list[Link]:
        """The old versions that are not needed, oldest first."""
        return [link for link in reversed(self.old) if link not in self.versions]

    def replayed(self) -> int:
        """How many old versions are needed only because restoring a kept step replays them."""
        steps = (self._graph.vertices[link].step for link in self.versions.intersection(self.old))
        return sum(not self._policy.keeps(step) for step in steps) if self._policy else 0

    def _need(self, link: Link) -> list[Link]:
        added = []
        while link not in self.versions:
            self.versions.add(link)
            added.append(link)
            if (vertex := self._graph.vertex(link)) and vertex.needs_parent:
                link = vertex.parents[0]
        return added


class _Expiry:
    """One `expire` call. Roots may move between its transactions, so each transaction reads them again."""

    def __init__(self, view: View, root: bytes, tip: Link, policy: Policy) -> None:
        self._root, self._tip, self._policy = root, tip, policy
        self._graph = _Graph(view)
        self._own = Needs(self._graph, policy)
        self._own.add_root(tip)
        self.candidates = [link for link in self._own.released() if not EXPIRED.get(view.txn_records, link)]
        self._candidate_set = set(self.candidates)
        self._others: dict[Policy | None, Needs] = {}
        self._seen_roots: set[tuple[bytes, Link]] = set()
        self._spared: set[Link] = set()
        self._spared_for: dict[str, None] = {}
        self._read_roots(view)

    def unneeded(self, links: list[Link]) -> list[Link]:
        return [link for link in links if link not in self._spared and link not in self._own.versions]

    def apply(self, start: int, view: View) -> list[Link]:
        """Expire the next batch of candidates, from index `start`, and return those that expired."""
        self._read_roots(view)
        view.txn_records.put(refs.POLICY_PREFIX + self._root, self._policy.to_bytes())
        for link in (expired := self.unneeded(self.candidates[start : start + VERSIONS_AT_ONCE])):
            EXPIRED.add(view.txn_records, link)
            notify_budgets(view.txn_records)
        return expired

    def report(self, expired: set[Link], freed_bytes: int | None) -> ExpireReport:
        replayed = self._own.replayed()
        return ExpireReport(len(expired), len(self._spared - expired), tuple(self._spared_for), replayed, freed_bytes)

    def _read_roots(self, view: View) -> None:
        self._graph.view, roots = view, refs.read_roots(view.txn_records)
        tip = roots.pop(self._root, None)
        if not tip or not is_on_line(Node(view, self._tip), Node(view, tip)):
            raise ConflictError(f"{refs.root_name(self._root)} was moved or dropped while it was being expired")
        self._own.add_root(tip)
        for root, link in roots.items():
            if (root, link) not in self._seen_roots:
                self._seen_roots.add((root, link))
                self._spare_for(root, link, Policy.from_bytes(view.txn_records.get(refs.POLICY_PREFIX + root)))

    def _spare_for(self, root: bytes, tip: Link, policy: Policy | None) -> None:
        is_new = policy not in self._others
        needs = self._others[policy] = self._others.get(policy) or Needs(self._graph, policy)
        added = needs.add_root(tip)
        if spared := self._candidate_set.intersection(needs.versions if is_new else added) - self._spared:
            self._spared |= spared
            self._spared_for[refs.root_name(root)] = None
