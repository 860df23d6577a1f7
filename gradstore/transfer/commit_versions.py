"""The second half of an import or pull: fetch the missing blocks, then add all versions and refs in one transaction."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from gradstore.blocks.database import BadBlockError
from gradstore.blocks.lmdb.local import View
from gradstore.errors import ConflictError, CorruptError, NotFoundError
from gradstore.history import refs
from gradstore.history.ancestry import is_on_line
from gradstore.history.node import Node, check_lineage, skip_link
from gradstore.history.version_records import EXPIRED, OUTLINES, notify_budgets, notify_gc
from gradstore.history.walk import BlockSet, Progress
from gradstore.ipld.link import Link
from gradstore.transfer.receive_blocks import MissingPrerequisiteError, Receiver
from gradstore.transfer.selection import Selection, descends, gc_as_conflict, outlines


class _RefMove(NamedTuple):
    old: Link | None
    new: Link
    received: Link
    """The source's tip. It equals `new`, unless the local ref is ahead of it and stays where it is."""


def commit_versions(
    receiver: Receiver,
    selection: Selection,
    names: Mapping[str, Link],
    heads: Sequence[Link],
    progress: Progress,
    *,
    revive: bool,
    force: bool,
) -> None:
    """Add the selected versions, and set the refs `names` and the unnamed `heads`.

    With `revive`, a version that has expired in the store gets its payload back if the source has it.
    """
    store, source, totals = receiver.store, receiver.source, receiver.totals

    def is_wanted(link: Link) -> bool:
        if not store.has(link):
            return True
        return revive and Node(store, link).is_expired() and receiver.source_has_payload(link) and source.has(link)

    moves = {name: _choose_move(receiver, name, tip, force) for name, tip in names.items()}
    wanted = dict.fromkeys(filter(is_wanted, selection.versions))
    relied_on = [link for link in selection.versions if link not in wanted]  # local versions that must survive any gc

    def will_exist(link: Link) -> bool:
        if link not in wanted and store.has(link):
            relied_on.append(Node(store, link).link)  # `Node` refuses a block that is not a version
            return True
        return link in wanted

    if lost := next((tip for tip in (*names.values(), *heads) if not will_exist(tip)), None):
        raise BadBlockError(lost, f"left out of {source.where}, although a ref or head points at it")
    left_out = outlines(receiver, selection.frontier, will_exist)
    blocks, expired = _fetch_blocks(receiver, wanted, progress)
    nodes = {link: receiver.get(link) for link in wanted}

    def commit(view: View) -> tuple[Collection[Link], list[Link]]:
        if view.sweeps() != receiver.sweeps_before:
            with gc_as_conflict(view, receiver.sweeps_before):
                view.require([*blocks, *relied_on])
        new = _add_versions(view, nodes, expired, left_out)
        return new, _move_roots(view, moves, list(heads), new)

    new, new_heads = store.change(commit)
    totals.add_blocks([len(nodes[link]) for link in new])
    totals.versions += len(wanted)
    totals.refs |= {name: move.new for name, move in moves.items()}
    totals.heads += new_heads


def _choose_move(receiver: Receiver, name: str, tip: Link, force: bool) -> _RefMove:
    if not (old := refs.find_ref(receiver.store, name)) or force:
        return _RefMove(old, tip, tip)
    ours, theirs = Node(receiver, old), Node(receiver, tip)
    orders = [(theirs, ours), (ours, theirs)]
    # Try the likelier order first, since `descends` reads a whole history before it returns False.
    for newer, older in orders if theirs.height >= ours.height else orders[::-1]:
        if descends(newer, older.link):
            return _RefMove(old, newer.link, tip)
    raise ConflictError(
        f"the ref {name!r} is at {old} in {receiver.where}, and {tip} is not known to descend from that version; "
        "choose another name with `to`, or use `force`, which keeps the old history as an unnamed head"
    )


def _fetch_blocks(receiver: Receiver, versions: Collection[Link], progress: Progress) -> tuple[set[Link], set[Link]]:
    """Copy the blocks that the store lacks. Return all blocks of `versions`, and the versions that have no payload."""
    needed, expired, needed_by, done = BlockSet(), set[Link](), dict[Link, int](), 0

    def missing() -> Iterator[Link]:
        """A generator, so that the first blocks are downloading while later versions are still being read."""
        for number, version in enumerate(versions):
            _check_version(node := Node(receiver, version))
            if not receiver.source_has_payload(version):
                expired.add(version)
            for link in filter(receiver.lacks, needed.add(node, with_payload=version not in expired)):
                needed_by[link] = number
                yield link

    try:
        for link, data in receiver.source.fetch(missing()):
            receiver.add(link, data)
            progress(done := max(done, needed_by.pop(link)), len(versions))
    except BadBlockError as error:  # a block that `since` left out may have expired in the store, which is not damage
        link, problem = error.args
        if not receiver.required or not problem.startswith("missing"):
            raise
        raise MissingPrerequisiteError(
            f"{receiver.source.where} holds only what is new since version {receiver.required[0]}, and relies on block "
            f"{link}, which {receiver.where} lacks; if that history has expired or is partial there, export "
            "without `since`"
        ) from None
    progress(len(versions), len(versions))
    receiver.flush()
    return needed.blocks, expired


def _check_version(node: Node) -> None:
    try:
        parent = node.ancestor(node.parents[0]) if node.parents else None
        check_lineage(node, parent, skip_link(parent) if parent else None)
    except BadBlockError:
        raise
    except (CorruptError, NotFoundError) as error:
        raise CorruptError(f"version {node.link} is invalid: {error}") from None


def _add_versions(
    view: View, nodes: Mapping[Link, bytes], expired: set[Link], left_out: Mapping[Link, bytes]
) -> Collection[Link]:
    """Write version nodes and outlines, and return the versions that are new. No local version loses its payload."""
    records, is_partial = view.txn_records, OUTLINES.may_exist(view.txn_records)
    new = dict.fromkeys(link for link in nodes if not view.has(link))
    view.write(list(nodes.items()))
    if new:
        view.upgrade_format()
    for link in nodes:
        if link in expired and link in new:
            EXPIRED.add(records, link)
        is_revived = link not in expired and EXPIRED.remove(records, link)
        if (is_partial and OUTLINES.remove(records, link)) or is_revived:  # a running gc must mark the version again
            notify_gc(records, link)
            notify_budgets(records)
    for link, node in left_out.items():
        if not view.has(link):
            OUTLINES.add(records, link, node)
    return new


def _move_roots(view: View, moves: Mapping[str, _RefMove], heads: list[Link], new: Collection[Link]) -> list[Link]:
    """Move the refs and add the heads. Return `heads` plus each received tip that a gap separates from its ref."""
    records = view.txn_records
    for name, (old, target, received) in moves.items():
        refs.move_ref(records, name, old, target)
        notify_gc(records, target)
        if old and not descends(Node(view, target), old):
            refs.keep_abandoned(records, name, old)
        if not descends(Node(view, target), received):
            heads.append(received)
    for head in heads:
        if head in new or not _is_on_any_line(view, head):
            refs.add_head(records, head)
            notify_gc(records, head)
    if records.may_hold(refs.HEAD_PREFIX):
        refs.remove_heads(records, (parent for link in new for parent in Node(view, link).parents))
    return heads


def _is_on_any_line(view: View, version: Link) -> bool:
    """Whether some ref or head reaches `version` along first parents."""
    if refs.read_root(view.txn_records, refs.head_key(version)):
        return True
    node = Node(view, version)
    return any(is_on_line(node, Node(view, root)) for root in refs.read_roots(view.txn_records).values())
