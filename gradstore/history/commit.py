"""Decide where a new version goes, and make it visible; move refs without losing a version."""

import operator
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

from gradstore.blocks.database import BadBlockError
from gradstore.blocks.lmdb.batch import Batch, node_block
from gradstore.blocks.lmdb.local import LocalDatabase, View
from gradstore.blocks.records import Records
from gradstore.errors import ConflictError, InvalidInputError, LimitError, NotFoundError
from gradstore.history import refs
from gradstore.history.ancestry import is_on_line
from gradstore.history.holdings import Holdings
from gradstore.history.node import MAX_PARENTS, MAX_STEP, Node, build_node, check_present
from gradstore.history.revisions import Revision, Revisions, resolve
from gradstore.history.version_records import EXPIRED, OUTLINES, is_unexpired, notify_gc
from gradstore.ipld.link import Link

Parents = Revisions


@dataclass(frozen=True, slots=True)
class Destination:
    """Where in the DAG a version is about to go."""

    parents: list[Node]
    step: int
    ref: str | None
    ref_was: Link | None
    sweeps: int
    """Their count before any parent was read. While it stands, no block has been deleted."""
    base: Node | None
    """The first parent, unless it has expired."""


class SweptError(Exception):
    """A gc has deleted a block that a put was counting on, so the put must start over."""


def find_destination(database: LocalDatabase, parent: Parents, ref: str | None, step: int | None) -> Destination:
    def read(records: Records) -> tuple[int, Link | None, bool]:
        tip = None if ref is None else refs.read_ref(records, ref)
        return records.state.sweeps, tip, tip is not None and is_unexpired(records, tip)

    if ref is not None:
        refs.check_name(ref)
    sweeps, ref_was, has_payload = database.records(read)
    if parent is None:
        try:
            parents = [Node(database, ref_was)] if ref_was else []
        except BadBlockError:
            if database.records(read)[1] == ref_was:
                raise
            return find_destination(database, parent, ref, step)  # it has just been dropped and swept
    else:
        revisions = parent if isinstance(parent, list | tuple) else [parent]
        if len(revisions) > MAX_PARENTS:
            raise LimitError(f"a version has at most {MAX_PARENTS} parents, not {len(revisions)}")
        parents = [resolve(database, revision) for revision in revisions]  # type: ignore[arg-type]
        if ref and ref_was and all(node.link != ref_was for node in parents):
            raise refs.conflict(ref, ref_was, parents[0].link if parents else None)
    first = parents[0] if parents else None
    base = first if first and (has_payload if first.link == ref_was else first.has_payload()) else None
    return Destination(parents, _step(step, first.step + 1 if first else 0), ref, ref_was, sweeps, base)


def _step(step: Any, least: int) -> int:
    try:
        number = least if step is None else operator.index(step)
    except TypeError:
        raise InvalidInputError(f"step must be an integer, not {step!r}") from None
    if number < least:
        raise InvalidInputError(f"step {number} is too small: steps only grow, and the next one here is {least}")
    if number > MAX_STEP:
        raise LimitError(f"step {number} is over the limit of {MAX_STEP}")
    return int(number)


def commit_version(batch: Batch, destination: Destination, meta: Any, value: Any, attachments: dict[str, Any]) -> Link:
    """Write the version node and lead a ref or head to it, in one transaction."""
    try:
        link, data = node_block(build_node(destination.parents, destination.step, meta, value, attachments))
    except NotFoundError as error:  # the parent's history, which the skip link leads into
        raise SweptError(error) from None

    def update(view: View) -> None:
        records = view.txn_records
        if destination.ref is None:
            refs.keep_as_head(records, link)
        else:
            refs.move_ref(records, destination.ref, destination.ref_was, link)
        refs.forget_heads(records, [parent.link for parent in destination.parents])
        EXPIRED.remove(records, link)  # the same version may have been put before
        OUTLINES.remove(records, link)
        if records.state.sweeps != destination.sweeps:
            _check_whole(view, link)
        notify_gc(records, link)
        view.upgrade_format()

    batch.commit(update, (link, data))
    return link


def _check_whole(view: View, link: Link) -> None:
    """All that a new version leads to must still be here: what it wrote, found to be here already, or reuses."""
    node = Node(view, link)
    try:
        for block in (*Holdings().add(node, with_payload=True), *node.parents):  # one that is here has all it leads to
            view.require(block)
    except BadBlockError as error:
        raise SweptError(error) from None


def set_ref(database: LocalDatabase, name: str, target: Node, expect: Revision | EllipsisType | None) -> None:
    """Point a ref at `target`. The version that it leaves becomes an unnamed head, unless it is still reachable."""
    refs.check_name(name)
    if expect is not ...:
        _swap(database, name, None if expect is None else resolve(database, expect).link, target)
        return None
    while True:
        try:
            return _swap(database, name, database.records(lambda records: refs.read_ref(records, name)), target)
        except ConflictError:
            continue


def _swap(database: LocalDatabase, name: str, old: Link | None, target: Node) -> None:
    left_behind = bool(old and not is_on_line(Node(database, old), target))

    def update(view: View) -> None:
        check_present(view, target.link)
        redirect(view.txn_records, name, old, target.link, left_behind)

    database.change(update)


def redirect(records: Records, name: str, old: Link | None, target: Link, left_behind: bool) -> None:
    """Swap a ref from `old`, which becomes an unnamed head if it is `left_behind` and no other ref is there."""
    refs.move_ref(records, name, old, target)
    notify_gc(records, target)
    if old and left_behind:
        records.delete(refs.POLICY_PREFIX + refs.ref_key(name))
        if all(refs.read_ref(records, other) != old for other in refs.ref_names(records)):
            refs.keep_as_head(records, old)
