"""Commit a new version, and move refs without making any version unreachable."""

import operator
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

from gradstore.blocks.database import BadBlockError
from gradstore.blocks.lmdb.batch import Batch, node_block
from gradstore.blocks.lmdb.local import LocalDatabase, View
from gradstore.blocks.records import Records
from gradstore.errors import InvalidInputError, LimitError, NotFoundError
from gradstore.history import refs
from gradstore.history.ancestry import is_on_line
from gradstore.history.arguments import brief
from gradstore.history.node import MAX_PARENTS, MAX_STEP, Node, build_node, check_present
from gradstore.history.revisions import Revision, Revisions, resolve
from gradstore.history.version_records import EXPIRED, OUTLINES, is_unexpired, notify_budgets, notify_gc
from gradstore.history.walk import BlockSet
from gradstore.ipld.link import Link

Parents = Revisions


@dataclass(frozen=True, slots=True)
class Destination:
    """Where in the DAG a new version will be committed."""

    parents: list[Node]
    step: int
    ref: str | None
    ref_was: Link | None
    """The version that the ref pointed at. The commit fails if the ref has moved since."""
    sweeps: int
    """The store's sweep count before any parent was read. If it has not changed, gc has deleted no block since."""
    base: Node | None
    """The version to code deltas against: the first parent, unless it has expired."""


class SweptError(Exception):
    """A gc has deleted a block that a put relies on, so the put must start over."""


def find_destination(database: LocalDatabase, parent: Parents, ref: str | None, step: int | None) -> Destination:
    """Resolve and validate the `parent`, `ref` and `step` arguments of a put."""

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
            return find_destination(database, parent, ref, step)  # the ref was dropped and swept since we read it
    else:
        revisions = parent if isinstance(parent, list | tuple) else [parent]
        if len(revisions) > MAX_PARENTS:
            raise LimitError(f"a version has at most {MAX_PARENTS} parents, not {len(revisions)}")
        parents = [resolve(database, revision) for revision in revisions]  # type: ignore[arg-type]
        if ref and ref_was and all(node.link != ref_was for node in parents):
            raise refs.conflict(ref, ref_was, parents[0].link if parents else None)
    first = parents[0] if parents else None
    base = first if first and (has_payload if first.link == ref_was else first.has_payload()) else None
    return Destination(parents, _checked_step(step, first.step + 1 if first else 0), ref, ref_was, sweeps, base)


def _checked_step(step: Any, least: int) -> int:
    try:
        number = least if step is None else operator.index(step)
    except TypeError:
        raise InvalidInputError(f"step must be an integer, not {brief(step)}") from None
    if number < least:
        raise InvalidInputError(f"step {brief(number)} is too small: steps only grow, and the next one here is {least}")
    if number > MAX_STEP:
        raise LimitError(f"step {brief(number)} is over the limit of {MAX_STEP}")
    return int(number)


def commit_version(batch: Batch, destination: Destination, meta: Any, value: Any, attachments: dict[str, Any]) -> Link:
    """Write the version node and point a ref or an unnamed head at it, in one transaction."""
    try:
        link, data = node_block(build_node(destination.parents, destination.step, meta, value, attachments))
    except NotFoundError as error:  # computing the skip link reads ancestors, which a gc may have deleted
        raise SweptError(error) from None

    def update(view: View) -> None:
        records = view.txn_records
        if destination.ref is None:
            refs.add_head(records, link)
        else:
            refs.move_ref(records, destination.ref, destination.ref_was, link)
        refs.remove_heads(records, [parent.link for parent in destination.parents])
        if EXPIRED.remove(records, link) | OUTLINES.remove(records, link):  # an identical version was put before
            notify_budgets(records)
        if records.state.sweeps != destination.sweeps:
            _check_whole(view, link)
        notify_gc(records, link)
        view.upgrade_format()

    batch.commit(update, (link, data))
    return link


def _check_whole(view: View, link: Link) -> None:
    """Check that the new version's blocks and parents survived a gc. A parent that is present has all its blocks."""
    node = Node(view, link)
    try:
        view.require([*BlockSet().add(node, with_payload=True), *node.parents])
    except BadBlockError as error:
        raise SweptError(error) from None


def set_ref(database: LocalDatabase, name: str, target: Node, expect: Revision | EllipsisType | None) -> None:
    """Point a ref at `target`. Its previous version becomes an unnamed head, unless it is still reachable."""
    refs.check_name(name)
    expected = None if expect is None or expect is ... else resolve(database, expect).link

    def update(view: View) -> None:
        check_present(view, target.link)
        old = refs.read_ref(view.txn_records, name) if expect is ... else expected
        refs.move_ref(view.txn_records, name, old, target.link)
        notify_gc(view.txn_records, target.link)
        if old and not is_on_line(Node(view, old), Node(view, target.link)):
            refs.keep_abandoned(view.txn_records, name, old)

    database.change(update)
