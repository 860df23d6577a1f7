"""Pull: copy what a store lacks of another's histories."""

from collections.abc import Callable
from functools import partial

from gradstore.blocks.database import Database
from gradstore.blocks.lmdb.local import LocalDatabase
from gradstore.history.node import node_or_outline
from gradstore.history.revisions import Revisions
from gradstore.history.version_records import OUTLINES
from gradstore.history.walk import Progress
from gradstore.ipld.link import Link
from gradstore.transfer.commit_versions import land, plan
from gradstore.transfer.receive_blocks import arriving
from gradstore.transfer.remote import Remote
from gradstore.transfer.report import Tally
from gradstore.transfer.selection import check_depth, check_renaming, everything, expanded, named, select


def pull_histories(
    store: LocalDatabase,
    source: Database,
    revisions: Revisions,
    to: str | None,
    depth: int | None,
    force: bool,
    tally: Tally,
    progress: Progress,
) -> None:
    """Each history arrives whole or not at all, one after the other."""
    check_depth(depth)
    chosen = everything(source) if revisions is None else expanded(source, revisions)
    check_renaming(to, len(chosen))
    for revision in chosen:
        if isinstance(source, Remote):
            source.forget()
        name, tip = named(source, revision, to)
        with arriving(store, tally) as arrival, arrival.trusting_nothing():
            arrival.source = source
            arrival.check_required()
            selection = select(arrival, [tip.link], _stop(store, source, depth), depth)
            names, heads = ({name: tip.link}, []) if name else ({}, [tip.link])
            land(arrival, plan(arrival, selection, names, heads, depth is not None, force), progress)


def _stop(store: LocalDatabase, source: Database, depth: int | None) -> Callable[[Link], bool]:
    """At what the store has; but if a gap or an expired payload may lie behind that, only at the source's boundary."""
    if depth is None and not store.records(OUTLINES.may_exist):
        return store.has

    def is_left_out(link: Link) -> bool:
        return bool(source.records(partial(OUTLINES.get, version=link))) and node_or_outline(source, link).is_outline

    return lambda link: is_left_out(link) and store.has(link)
