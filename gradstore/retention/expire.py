"""Let the older payloads of a ref or head go. Their blocks stay until a gc."""

import operator
from dataclasses import dataclass
from functools import partial
from typing import Any

from gradstore.blocks.lmdb.local import LocalDatabase, View
from gradstore.errors import ConflictError, InvalidInputError
from gradstore.history import refs
from gradstore.history.ancestry import first_height, is_on_line, oldest_where
from gradstore.history.node import MAX_STEP, Node
from gradstore.history.revisions import Revision
from gradstore.history.version_records import EXPIRED
from gradstore.ipld.link import Link
from gradstore.retention.marking import Marker
from gradstore.retention.needs import Claim, Graph, Policy, read_policy, write_policy
from gradstore.retention.roots import root_key, weigh

MARKS_AT_ONCE = 1000


@dataclass(frozen=True, slots=True)
class ExpireReport:
    expired: int
    """How many versions this call let go."""
    spared: int
    """How many it would have let go, but that other refs or heads need."""
    spared_for: tuple[str, ...]
    """Refs and heads that between them need those."""
    replayed: int
    """How many it would have let go, but that restoring a kept step of a recorded run replays."""
    freed_bytes: int | None = None
    """By the next gc, because of this call. Only a dry run counts them, since that takes reading every history."""


def expire(
    database: LocalDatabase, revision: Revision, keep_last: int | None, keep_every: int | None, dry_run: bool
) -> ExpireReport:
    database.check_writable(dry_run)
    if keep_last is None and keep_every is None:
        raise InvalidInputError("say what to keep: give keep_last, keep_every or both")
    counts = _count("keep_last", keep_last, least=0, default=1), _count("keep_every", keep_every, least=1, default=0)
    if not (plan := database.read(lambda view: _plan(view, root_key(view, revision, "expire"), *counts))):
        return ExpireReport(0, 0, (), 0, 0 if dry_run else None)
    if dry_run:
        chosen = set(plan.unneeded(plan.let_go))
        marker = Marker(database, as_expired=chosen)
        marker.add(database.records(refs.read_roots).values())
        return plan.report(chosen, weigh(database, marker, chosen)[1])
    starts = range(0, len(plan.let_go) or 1, MARKS_AT_ONCE)  # at least one, to write the policy
    return plan.report({link for start in starts for link in database.change(partial(plan.mark, start))}, None)


def _count(name: str, value: Any, least: int, default: int) -> int:
    if value is None:
        return default
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= operator.index(value) <= MAX_STEP:
        raise InvalidInputError(f"{name} must be an integer from {least} to {MAX_STEP}, not {value!r:.40}")
    return operator.index(value)


def _plan(view: View, root: bytes, keep_last: int, keep_every: int) -> "_Plan | None":
    view.txn_records.check()  # a hidden ref could not ask to be spared
    tip = Node(view, refs.read_roots(view.txn_records)[root])
    if keep_last > tip.height - first_height(tip):
        return None
    edge = oldest_where(tip, lambda node: node.height >= tip.height - keep_last)
    return _Plan(view, root, tip.link, Policy(edge.link, keep_every))


class _Plan:
    """What one root lets go, and what the others need. Each transaction first catches up with those that moved."""

    def __init__(self, view: View, root: bytes, tip: Link, policy: Policy) -> None:
        self._root, self._tip, self._policy = root, tip, policy
        self._graph = Graph(view)
        self._own = Claim(self._graph, policy)
        self._own.extend(tip)
        self.let_go = [
            link
            for link in reversed(self._own.old)
            if link not in self._own.needed and not EXPIRED.get(view.txn_records, link)
        ]
        self._at_stake = set(self.let_go)
        self._claims: dict[Policy | None, Claim] = {}
        self._known: set[tuple[bytes, Link]] = set()
        self._spared: set[Link] = set()
        self._spared_for: dict[str, None] = {}
        self._catch_up(view)

    def unneeded(self, links: list[Link]) -> list[Link]:
        return [link for link in links if link not in self._spared and link not in self._own.needed]

    def mark(self, start: int, view: View) -> list[Link]:
        self._catch_up(view)
        write_policy(view.txn_records, self._root, self._policy)
        for link in (chosen := self.unneeded(self.let_go[start : start + MARKS_AT_ONCE])):
            EXPIRED.add(view.txn_records, link)
        return chosen

    def report(self, expired: set[Link], freed_bytes: int | None) -> ExpireReport:
        every, facts = self._policy.keep_every, self._graph.facts
        kept = (link for link in self._own.old if link in self._own.needed)
        replayed = sum(not every or facts(link).step % every != 0 for link in kept)
        return ExpireReport(len(expired), len(self._spared - expired), tuple(self._spared_for), replayed, freed_bytes)

    def _catch_up(self, view: View) -> None:
        self._graph.database, roots = view, refs.read_roots(view.txn_records)
        tip = roots.pop(self._root, None)
        if not tip or not is_on_line(Node(view, self._tip), Node(view, tip)):
            raise ConflictError(f"{refs.root_name(self._root)} was moved or dropped while it was being expired")
        self._own.extend(tip)
        for root, link in roots.items():
            if (root, link) not in self._known:
                self._known.add((root, link))
                self._spare_for(root, link, read_policy(view.txn_records, root))

    def _spare_for(self, root: bytes, tip: Link, policy: Policy | None) -> None:
        is_new = policy not in self._claims
        claim = self._claims[policy] = self._claims.get(policy) or Claim(self._graph, policy)
        added = claim.extend(tip)
        if spared := self._at_stake.intersection(claim.needed if is_new else added) - self._spared:
            self._spared |= spared
            self._spared_for[refs.root_name(root)] = None
