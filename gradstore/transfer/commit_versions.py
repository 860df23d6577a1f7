"""Carry out a plan: fetch what is lacking, and then make all of it visible in one transaction."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradstore.blocks.database import BadBlockError
from gradstore.blocks.lmdb.local import View
from gradstore.errors import ConflictError, CorruptError, NotFoundError
from gradstore.history import refs
from gradstore.history.ancestry import is_on_line
from gradstore.history.commit import redirect
from gradstore.history.holdings import Holdings
from gradstore.history.node import Node, check_lineage, skip_link
from gradstore.history.version_records import EXPIRED, OUTLINES, notify_gc
from gradstore.history.walk import Progress
from gradstore.ipld.link import Link
from gradstore.transfer.receive_blocks import Arrival
from gradstore.transfer.selection import Selection, descends, outlines, ref_at, swept


class Move(NamedTuple):
    old: Link | None
    new: Link
    tip: Link
    """What has arrived. It is `new`, unless the ref is ahead and stays."""


@dataclass(frozen=True, slots=True)
class Plan:
    versions: list[Link]
    """Those to add, or to give their payloads back; parents first."""
    outlines: Mapping[Link, bytes]
    relied_on: list[Link]
    """The versions of the store that they lead to."""
    moves: Mapping[str, Move]
    heads: Sequence[Link]


def plan(
    arrival: Arrival, selection: Selection, names: Mapping[str, Link], heads: Sequence[Link], revive: bool, force: bool
) -> Plan:
    """With `revive`, a version that has expired here gets its payload back if the source has it."""
    store = arrival.store

    def is_wanted(link: Link) -> bool:
        if not store.has(link):
            return True
        return revive and Node(store, link).is_expired() and arrival.has_payload_of(link) and arrival.source.has(link)

    moves = {name: _move(arrival, name, tip, force) for name, tip in names.items()}
    versions = dict.fromkeys(filter(is_wanted, selection.versions))
    relied_on = [link for link in selection.versions if link not in versions]

    def is_there(link: Link) -> bool:
        if link not in versions and store.has(link):
            relied_on.append(Node(store, link).link)  # which refuses a block that is no version
            return True
        return link in versions

    if lost := next((tip for tip in (*names.values(), *heads) if not is_there(tip)), None):
        raise BadBlockError(lost, f"left out of {arrival.source.where}, though a ref or head is there")
    return Plan(list(versions), outlines(arrival, selection.beyond, is_there), relied_on, moves, heads)


def _move(arrival: Arrival, name: str, tip: Link, force: bool) -> Move:
    if not (old := ref_at(arrival.store, name)) or force:
        return Move(old, tip, tip)
    ours, theirs = Node(arrival, old), Node(arrival, tip)
    ways = [(theirs, ours), (ours, theirs)]
    for newer, older in ways if theirs.height >= ours.height else ways[::-1]:  # a "no" takes reading a whole history
        if descends(newer, older.link):
            return Move(old, newer.link, tip)
    raise ConflictError(
        f"the ref {name!r} is at {old} in {arrival.store.where}, and {tip} is not known to follow from that; "
        "take it under another name with `to`, or use `force`, which keeps the old history as an unnamed head"
    )


def land(arrival: Arrival, plan: Plan, progress: Progress) -> None:
    """Fetch what the versions hold and the store lacks, and then commit."""
    holdings, expired, first_holder, done = Holdings(), set[Link](), dict[Link, int](), 0

    def lacking() -> Iterator[Link]:
        """Lazily, so that the first blocks are on their way while later versions are still being read."""
        for number, version in enumerate(plan.versions):
            _check_version(node := Node(arrival, version))
            if not arrival.has_payload_of(version):
                expired.add(version)
            for link in holdings.add(node, with_payload=version not in expired):
                if arrival.lacks(link):
                    first_holder[link] = number
                    yield link

    with arrival.counting_on_store():
        for link, data in arrival.source.fetch(lacking()):
            arrival.take(link, data)
            progress(done := max(done, first_holder.pop(link)), len(plan.versions))
    progress(len(plan.versions), len(plan.versions))
    arrival.flush()
    nodes = {link: arrival.get(link) for link in plan.versions}

    def commit(view: View) -> tuple[list[Link], list[Link]]:
        if view.sweeps() != arrival.sweeps_before:
            _check_not_swept(view, [*holdings.blocks, *plan.relied_on])
        new = _add_versions(view, plan, nodes, expired)
        return list(new), _move_roots(view, plan, new)

    new, heads = arrival.store.change(commit)
    arrival.tally.count(len(nodes[link]) for link in new)
    arrival.tally.versions += len(plan.versions)
    arrival.tally.name({name: move.new for name, move in plan.moves.items()}, heads)


def _check_version(node: Node) -> None:
    try:
        parent = node.ancestor(node.parents[0]) if node.parents else None
        check_lineage(node, parent, skip_link(parent) if parent else None)
    except BadBlockError:
        raise
    except (CorruptError, NotFoundError) as error:
        raise CorruptError(f"version {node.link} is not sound: {error}") from None


def _check_not_swept(view: View, links: Sequence[Link]) -> None:
    try:
        for link in links:
            view.require(link)
    except BadBlockError as error:
        raise swept(view, error) from None


def _add_versions(view: View, plan: Plan, nodes: Mapping[Link, bytes], expired: set[Link]) -> Collection[Link]:
    """It returns those that are new. One that has its payload here keeps it."""
    records, is_partial = view.txn_records, OUTLINES.may_exist(view.txn_records)
    new = dict.fromkeys(link for link in plan.versions if not view.has(link))
    view.write(list(nodes.items()))
    if new:
        view.upgrade_format()
    for link in plan.versions:
        if link in expired and link in new:
            EXPIRED.add(records, link)
        is_revived = link not in expired and EXPIRED.remove(records, link)
        if (is_partial and OUTLINES.remove(records, link)) or is_revived:  # a gc under way has to look at it again
            notify_gc(records, link)
    for link, node in plan.outlines.items():
        if not view.has(link):
            OUTLINES.add(records, link, node)
    return new


def _move_roots(view: View, plan: Plan, new: Collection[Link]) -> list[Link]:
    """It returns the versions that have arrived without a name, or lie beyond a gap in the history of theirs."""
    records, heads = view.txn_records, list(plan.heads)
    for name, (old, target, tip) in plan.moves.items():
        redirect(records, name, old, target, left_behind=bool(old and not descends(Node(view, target), old)))
        heads += [] if descends(Node(view, target), tip) else [tip]
    for head in heads:
        if head in new or not _is_on_a_line(view, head):
            refs.keep_as_head(records, head)
            notify_gc(records, head)
    if records.may_hold(refs.HEAD_PREFIX):
        refs.forget_heads(records, (parent for link in new for parent in Node(view, link).parents))
    return heads


def _is_on_a_line(view: View, version: Link) -> bool:
    """Of any ref or head."""
    if refs.read_root(view.txn_records, refs.head_key(version)):
        return True
    node = Node(view, version)
    return any(is_on_line(node, Node(view, root)) for root in refs.read_roots(view.txn_records).values())
