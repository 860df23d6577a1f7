"""`Store.pull`: copy the versions and blocks that a store lacks from a remote, a CAR file or another store."""

from collections.abc import Callable
from contextlib import closing
from functools import partial

from gradstore.blocks.database import Database
from gradstore.blocks.lmdb.local import LocalDatabase, local
from gradstore.errors import ConflictError, CorruptError, InvalidInputError
from gradstore.history.arguments import checked_count
from gradstore.history.node import node_or_outline
from gradstore.history.revisions import Revision, Revisions
from gradstore.history.version_records import OUTLINES
from gradstore.history.walk import Progress, check_progress
from gradstore.ipld.link import Link
from gradstore.transfer.addresses import Address
from gradstore.transfer.commit_versions import commit_versions
from gradstore.transfer.connect import connect
from gradstore.transfer.external import MAX_RACES, Remote
from gradstore.transfer.manifest import ManifestDatabase
from gradstore.transfer.receive_blocks import receiving
from gradstore.transfer.repair import repair_blocks
from gradstore.transfer.report import Totals, TransferReport
from gradstore.transfer.selection import check_new_name, expand, resolve_named, revision_list, select


def pull(
    database: Database,
    address: Address,
    revisions: Revisions,
    to: str | None,
    depth: int | None,
    force: bool,
    repair: bool,
    progress: Progress | None,
) -> TransferReport:
    (store := local(database)).check_writable()
    progress, depth = check_progress(progress), checked_count("depth", depth, 1)
    if repair and (to is not None or depth is not None or force):
        raise InvalidInputError("a repair moves no ref and adds no version, so it takes no `to`, `depth` or `force`")
    check_new_name(to, len(revision_list(revisions)))  # before connecting, which may scan a whole CAR file
    with closing(connect(address, to_pull=not repair)) as source:
        if repair:
            return repair_blocks(store, source, revisions, progress)
        return copy_histories(store, source, expand(source, revisions, with_heads=True), to, depth, force, progress)


def copy_histories(
    store: LocalDatabase,
    source: Database,
    revisions: list[Revision],
    to: str | None,
    depth: int | None,
    force: bool,
    progress: Progress,
) -> TransferReport:
    """Copy one history after another, each in a transaction of its own."""
    check_new_name(to, len(revisions))
    totals = Totals()

    def copy(revision: Revision) -> None:
        name, tip = resolve_named(source, revision, to)
        with receiving(store, source, totals) as receiver:
            receiver.check_required(source.requires if isinstance(source, ManifestDatabase) else ())
            selection = select(receiver, [tip.link], _stop_condition(store, source, depth), depth)
            names, heads = ({name: tip.link}, []) if name else ({}, [tip.link])
            commit_versions(receiver, selection, names, heads, progress, revive=depth is not None, force=force)

    for revision in revisions:
        if isinstance(source, Remote):
            _despite_gc(source, partial(copy, revision))
        else:
            copy(revision)
    return totals.report()


def _despite_gc(remote: Remote, copy: Callable[[], None]) -> None:
    """Start again if the remote's ref was expired or repacked meanwhile. The blocks that have arrived are kept."""
    for _ in range(MAX_RACES):
        remote.reset()
        sweeps = remote.sweeps()
        try:
            return copy()
        except CorruptError:
            if remote.sweeps() == sweeps:
                raise
    raise ConflictError(f"gcs keep moving the blocks of {remote.where}; pull again to go on")


def _stop_condition(store: LocalDatabase, source: Database, depth: int | None) -> Callable[[Link], bool]:
    """Normally the walk stops at versions that the store has.

    If the pull may fill a gap or restore an expired payload behind those, it continues to the source's own boundary.
    """
    if depth is None and not store.records(OUTLINES.may_exist):
        return store.has

    def is_left_out(link: Link) -> bool:
        has_outline = source.records(lambda records: OUTLINES.get(records, link))
        return bool(has_outline) and node_or_outline(source, link).is_outline

    return lambda link: is_left_out(link) and store.has(link)
