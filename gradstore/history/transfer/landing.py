"""Carry out a plan: fetch what is lacking, and then make all of it visible in one transaction."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from gradstore.blocks.database import BadBlockError
from gradstore.blocks.local import View
from gradstore.errors import CorruptError, NotFoundError
from gradstore.history import absent, expiry, journal, refs
from gradstore.history.ancestry import is_on_line
from gradstore.history.commit import redirect
from gradstore.history.holdings import Holdings
from gradstore.history.node import Node, check_lineage, skip_link
from gradstore.history.transfer.planning import Plan
from gradstore.history.transfer.receiving import Arrival
from gradstore.history.transfer.selection import descends, swept
from gradstore.history.walk import Progress
from gradstore.ipld.link import Link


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
    records, is_partial = view.held, absent.are_any(view.held)
    new = dict.fromkeys(link for link in plan.versions if not view.has(link))
    view.write(list(nodes.items()))
    if new:
        view.upgrade_format()
    for link in plan.versions:
        if link in expired and link in new:
            expiry.mark(records, link)
        is_revived = link not in expired and expiry.unmark(records, link)
        if (is_partial and absent.unmark(records, link)) or is_revived:  # a gc under way has to look at it again
            journal.note(records, link)
    for link, node in plan.outlines.items():
        if not view.has(link):
            absent.mark(records, link, node)
    return new


def _move_roots(view: View, plan: Plan, new: Collection[Link]) -> list[Link]:
    """It returns the versions that have arrived without a name, or lie beyond a gap in the history of theirs."""
    records, heads = view.held, list(plan.heads)
    for name, (old, target, tip) in plan.moves.items():
        redirect(records, name, old, target, left_behind=bool(old and not descends(Node(view, target), old)))
        heads += [] if descends(Node(view, target), tip) else [tip]
    for head in heads:
        if head in new or not _is_on_a_line(view, head):
            refs.keep_as_head(records, head)
            journal.note(records, head)
    if records.may_hold(refs.HEAD_PREFIX):
        refs.forget_heads(records, (parent for link in new for parent in Node(view, link).parents))
    return heads


def _is_on_a_line(view: View, version: Link) -> bool:
    """Of any ref or head."""
    if refs.read_root(view.held, refs.head_key(version)):
        return True
    node = Node(view, version)
    return any(is_on_line(node, Node(view, root)) for root in refs.read_roots(view.held).values())
