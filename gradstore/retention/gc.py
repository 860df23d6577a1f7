"""`Store.gc`: a mark-and-sweep garbage collector that runs beside live writers.

Two rules make that safe:

1. While a gc runs, writers record in a journal each version that they make reachable. Every transaction that deletes
   blocks first marks from that journal.
2. Versions are deleted before all other blocks, and children before parents. So a version that is present has all its
   blocks, even if the gc is killed.
"""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from gradstore.blocks.lmdb import leases
from gradstore.blocks.lmdb.local import FORMAT_KEY, LocalDatabase, View
from gradstore.blocks.records import STATE_KEY, Records
from gradstore.errors import ConflictError, CorruptError, FormatVersionError, GradStoreError, StorageError
from gradstore.history import refs
from gradstore.history.node import node_or_outline
from gradstore.history.version_records import CENSUS_KEY, EXPIRED, JOURNAL, OUTLINES
from gradstore.history.walk import Progress, check_progress, children_first
from gradstore.ipld.link import Link
from gradstore.retention.marking import Marker, versions_among
from gradstore.runtime.reprs import short_repr

BLOCKS_AT_ONCE = 500  # the limits of one write transaction
BYTES_AT_ONCE = 64 << 20
MARKING_SECONDS = 0.01
PAUSE_SECONDS = 0.001  # between transactions; LMDB's write lock is not fair, so writers could starve

_KNOWN_RECORDS = {FORMAT_KEY, STATE_KEY, refs.REF_PREFIX, refs.HEAD_PREFIX, refs.POLICY_PREFIX}
_KNOWN_RECORDS |= {EXPIRED.prefix, OUTLINES.prefix, JOURNAL.prefix, CENSUS_KEY}


@dataclass(frozen=True, slots=True)
class GcReport:
    """What `Store.gc` deleted. New versions reuse the freed space; `Store.compact` returns it to the file system."""

    versions: int
    """How many dropped versions were deleted. On a remote they are not counted, and this is 0."""
    blocks: int
    """How many blocks were deleted or, on a remote, how many objects."""
    freed_bytes: int
    spared_bytes: int = 0
    """On a remote, the unneeded bytes that were left because they are younger than `grace`."""

    __repr__ = short_repr


def gc(database: LocalDatabase, dry_run: bool, progress: Progress | None) -> GcReport:
    progress = check_progress(progress)
    database.check_writable(dry_run)
    with database.gc_lock():
        try:
            database.check_pages()
            if dry_run:
                return _Collector(database).estimate()
            database.clear_leftovers()
            with _journaling(database) as gc_id:
                return _Collector(database).sweep(gc_id, progress)
        except CorruptError as error:
            raise CorruptError(f"gc does not sweep a damaged store; run `verify` for details: {error}") from error


@contextmanager
def _journaling(database: LocalDatabase) -> Iterator[int]:
    """Make writers keep the journal during the block. Yields the random id under which this gc owns the journal."""
    gc_id = secrets.randbits(63) + 1

    def try_to_set(owner: int, view: View) -> bool:
        """Delete part of the journal. Once it is empty, set its owner (0 for nobody) and return True."""
        records = view.txn_records
        if not owner and records.state.collector not in (0, gc_id):  # another gc has taken over
            return True
        is_empty = len(_pop_journal(records)) < BLOCKS_AT_ONCE
        records.state = records.state._replace(collector=owner if is_empty else 0)
        return is_empty

    def set_owner(owner: int) -> None:
        while not database.change(partial(try_to_set, owner)):
            time.sleep(PAUSE_SECONDS)

    try:
        set_owner(gc_id)
        yield gc_id
    except BaseException:
        with suppress(GradStoreError):  # if this fails, the next gc clears the journal
            set_owner(0)
        raise
    set_owner(0)


def _pop_journal(records: Records) -> list[Link]:
    """Remove up to `BLOCKS_AT_ONCE` versions from the journal, and return them."""
    versions = []
    for key in records.keys(JOURNAL.prefix, BLOCKS_AT_ONCE):
        versions.append(Link(records.get(key) or b""))
        records.delete(key)
    return versions


def checked_roots(records: Records) -> list[Link]:
    """All refs and heads. A lost record, or one of an unknown kind, might keep blocks alive, so either is an error."""
    records.check()
    if unknown := records.kinds() - _KNOWN_RECORDS:
        raise FormatVersionError(f"this release does not know records of the kind {min(unknown)!r}; upgrade gradstore")
    return list(refs.read_roots(records).values())


class _Collector:
    """The constructor marks from the roots, and lists the unmarked blocks in a safe order for deletion."""

    def __init__(self, database: LocalDatabase) -> None:
        self._database, self._marker = database, Marker(database)
        self._is_marking = False  # a failed delete is retried with a smaller batch, but a failed read is not
        self._mark_roots()
        live = self._marker.live
        self._sizes = database.sizes(lambda blocks: {link: size for link, size in blocks if link not in live})
        self._versions = versions_among(database, self._sizes)
        graph, left_out = dict(self._versions), database.records(OUTLINES.versions)
        if left_out:  # across a gap in a partial history, only skip links give the order of deletion
            unneeded = [link for link in left_out if not self._is_kept(link)]
            self._sizes |= dict.fromkeys(unneeded, 0)
            for link in (*unneeded, *(link for link, parents in self._versions.items() if parents)):
                graph[link] = node_or_outline(database, link).linked_versions()
        self._order = children_first(graph) + [link for link in self._sizes if link not in graph]

    def estimate(self) -> GcReport:
        spared = leases.leased(self._database.folder)
        self._mark_roots()
        return self._report([link for link in self._order if not self._is_kept(link) and link not in spared])

    def sweep(self, gc_id: int, progress: Progress) -> GcReport:
        deleted: list[Link] = []
        done, most = 0, BLOCKS_AT_ONCE
        while done < len(self._order):
            batch = self._next_batch(done, most)
            try:
                gone = self._database.change(partial(self._delete, gc_id, batch))
            except StorageError:  # deleting needs free pages too, so on a full disk start with one block at a time
                if most == 1 or self._is_marking:
                    raise
                most = 1
                continue
            if gone is None:
                self._marker.finish()
            else:
                deleted += gone
                if sum(map(self._sizes.__getitem__, gone)) >= BYTES_AT_ONCE // 2:
                    self._database.unmap()  # deleting a block maps its pages, which inflates the resident size
                done, most = done + len(batch), min(2 * most, BLOCKS_AT_ONCE)
            progress(done, len(self._order))
            time.sleep(PAUSE_SECONDS)
        return self._report(deleted)

    def _is_kept(self, link: Link) -> bool:
        """Whether a block is live, or is an outline that a live skip link points to."""
        return link in self._marker.live or (link in self._marker.skipped_to and link not in self._versions)

    def _mark_roots(self) -> None:
        self._marker.add(root for root in self._database.records(checked_roots) if root not in self._marker.versions)
        self._marker.finish()

    def _next_batch(self, start: int, most: int) -> list[Link]:
        batch, size = [], 0
        for link in self._order[start : start + most]:
            batch.append(link)
            if (size := size + self._sizes[link]) >= BYTES_AT_ONCE:
                break
        return batch

    def _delete(self, gc_id: int, batch: list[Link], view: View) -> list[Link] | None:
        """Mark from the journal, then delete the blocks of `batch` that are still garbage, and return those.

        Returns None, with nothing deleted, if there is too much to mark while holding the write lock.
        """
        records = view.txn_records
        if records.state.collector != gc_id:
            raise ConflictError("this gc has stopped because another one, or a rescue, has started")
        self._marker.add(moved := _pop_journal(records))
        self._is_marking = True
        is_marked = self._marker.advance(view, MARKING_SECONDS)
        self._is_marking = False
        if not is_marked or len(moved) == BLOCKS_AT_ONCE:
            return None
        # A lease never spares a version node, which would then outlive its blocks.
        spared = leases.leased(view.folder).difference(link for link in batch if link in self._versions)
        garbage = [link for link in batch if not self._is_kept(link) and link not in spared]
        for link in self._marker.skipped_to.intersection(garbage):  # live skip links still need these nodes
            OUTLINES.add(records, link, view.get(link))
        gone = [link for link in garbage if view.delete(link) or OUTLINES.remove(records, link)]
        for link in gone:
            if link in self._versions:
                EXPIRED.remove(records, link)
        records.state = records.state._replace(sweeps=records.state.sweeps + bool(gone))
        return gone

    def _report(self, blocks: list[Link]) -> GcReport:
        versions = sum(self._versions.get(link) is not None for link in blocks)
        return GcReport(versions, len(blocks), sum(self._sizes[link] for link in blocks))
