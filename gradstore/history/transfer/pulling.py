"""Pull: copy what a store lacks of another's histories."""

from gradstore.blocks.database import Database
from gradstore.blocks.local import LocalDatabase
from gradstore.history import absent, refs
from gradstore.history.revisions import Revision
from gradstore.history.transfer.foreign import Remote
from gradstore.history.transfer.receiving import arriving, plan
from gradstore.history.transfer.report import Tally
from gradstore.history.transfer.selection import Revisions, check_depth, check_renaming, expanded, named, select
from gradstore.history.walk import Progress


def pull(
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
            may_stop = depth is None and not store.records(absent.are_any)  # or a gap may lie behind what is here
            selection = select(arrival, [tip.link], store.has if may_stop else None, depth)
            names, heads = ({name: tip.link}, []) if name else ({}, [tip.link])
            arrival.land(plan(arrival, selection, names, heads, depth is not None, force), progress)


def everything(source: Database) -> list[Revision]:
    """Its refs and unnamed heads."""
    heads = list(map(str, source.records(refs.read_heads)))
    return [*source.records(refs.ref_names), *heads] if heads else expanded(source, None)
