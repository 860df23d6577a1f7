"""gc: delete the blocks to which nothing leads, beside live writers.

Two rules make that safe. Each transaction that deletes first marks from what the journal says has moved. And versions
go before all other blocks, children before parents, so a version that is here is whole even if the gc is killed.
"""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from gradstore.blocks.lmdb import leases, locks
from gradstore.blocks.lmdb.folder import DATA_FILE
from gradstore.blocks.lmdb.local import FORMAT_KEY, LocalDatabase, View
from gradstore.blocks.records import STATE_KEY, Records
from gradstore.errors import ConflictError, CorruptError, FormatVersionError, GradStoreError, StorageError
from gradstore.history import refs
from gradstore.history.node import node_or_outline
from gradstore.history.version_records import EXPIRED, JOURNAL, OUTLINES
from gradstore.history.walk import Progress, check_progress, children_first
from gradstore.ipld.link import Link
from gradstore.retention.marking import Marker, versions_among

BLOCKS_AT_ONCE = 500
BYTES_AT_ONCE = 64 << 20
MARKING_SECONDS = 0.01
PAUSE_SECONDS = 0.001  # LMDB's lock is not fair

_KINDS = {FORMAT_KEY, STATE_KEY, refs.REF_PREFIX, refs.HEAD_PREFIX, refs.POLICY_PREFIX}
_KINDS |= {EXPIRED.prefix, OUTLINES.prefix, JOURNAL.prefix}


@dataclass(frozen=True, slots=True)
class GcReport:
    """What was deleted. New versions use its room; `compact` gives that back to the file system."""

    versions: int
    blocks: int
    freed_bytes: int


def gc(database: LocalDatabase, dry_run: bool, progress: Progress | None) -> GcReport:
    check_progress(progress)
    database.check_writable(dry_run)
    with locks.exclusive(database.folder / DATA_FILE):  # one gc waits for another
        try:
            database.check_pages()
            if dry_run:
                return _Collector(database).estimate()
            database.clear_leftovers()
            with _journal_kept(database) as number:
                return _Collector(database).sweep(number, progress)
        except CorruptError as error:
            raise CorruptError(f"gc does not sweep a damaged store, which `verify` describes: {error}") from error


@contextmanager
def _journal_kept(database: LocalDatabase) -> Iterator[int]:
    number = secrets.randbits(63) + 1

    def reset(collector: int, view: View) -> bool:
        """Empty the journal, a part at a time, and then hand it to `collector`."""
        if not collector and view.txn_records.state.collector not in (0, number):
            return True
        is_empty = len(_take_journal(view.txn_records, BLOCKS_AT_ONCE)) < BLOCKS_AT_ONCE
        view.txn_records.state = view.txn_records.state._replace(collector=collector if is_empty else 0)
        return is_empty

    def hand_to(collector: int) -> None:
        while not database.change(partial(reset, collector)):
            time.sleep(PAUSE_SECONDS)

    try:
        hand_to(number)
        yield number
    except BaseException:
        with suppress(GradStoreError):  # the next gc does it too
            hand_to(0)
        raise
    hand_to(0)


def _take_journal(records: Records, most: int) -> list[Link]:
    versions = []
    for key in records.keys(JOURNAL.prefix, most):
        versions.append(Link(records.get(key) or b""))
        records.delete(key)
    return versions


def _roots(records: Records) -> list[Link]:
    records.check()
    if unknown := records.kinds() - _KINDS:
        raise FormatVersionError(
            f"this release does not know what the records {min(unknown)!r} keep; upgrade gradstore"
        )
    return list(refs.read_roots(records).values())


class _Collector:
    """Making one marks from the roots, and lists the garbage in the order in which it may go."""

    def __init__(self, database: LocalDatabase) -> None:
        self._database, self._marker = database, Marker(database)
        self._is_marking = False
        self._mark_roots()
        live = self._marker.live
        self._sizes = database.sizes(lambda blocks: {link: size for link, size in blocks if link not in live})
        self._versions = versions_among(database, self._sizes)
        graph, left_out = dict(self._versions), database.records(OUTLINES.versions)
        if left_out:  # across a gap, only skip links tell which must go first
            unneeded = [link for link in left_out if not self._is_kept(link)]
            self._sizes |= dict.fromkeys(unneeded, 0)
            for link in (*unneeded, *(link for link, parents in self._versions.items() if parents)):
                graph[link] = node_or_outline(database, link).leads_to()
        self._order = children_first(graph) + [link for link in self._sizes if link not in graph]

    def estimate(self) -> GcReport:
        spared = leases.leased(self._database.folder)
        self._mark_roots()
        return self._report([link for link in self._order if not self._is_kept(link) and link not in spared])

    def sweep(self, number: int, progress: Progress | None) -> GcReport:
        deleted: list[Link] = []
        done, most = 0, BLOCKS_AT_ONCE
        while done < len(self._order):
            part = self._part(done, most)
            try:
                gone = self._database.change(partial(self._delete, number, part))
            except StorageError:  # deleting takes free pages too, and on a full disk there are few until it has begun
                if most == 1 or self._is_marking:
                    raise
                most = 1
                continue
            if gone is None:
                self._marker.finish()
            else:
                deleted += gone
                if sum(map(self._sizes.__getitem__, gone)) >= BYTES_AT_ONCE // 2:
                    self._database.unmap()  # deleting a block maps the pages around its first
                done, most = done + len(part), min(2 * most, BLOCKS_AT_ONCE)
            if progress:
                progress(done, len(self._order))
            time.sleep(PAUSE_SECONDS)
        return self._report(deleted)

    def _is_kept(self, link: Link) -> bool:
        return link in self._marker.live or (link in self._marker.skipped_to and link not in self._versions)

    def _mark_roots(self) -> None:
        self._marker.add(root for root in self._database.records(_roots) if root not in self._marker.versions)
        self._marker.finish()

    def _part(self, start: int, most: int) -> list[Link]:
        part, size = [], 0
        for link in self._order[start : start + most]:
            part.append(link)
            if (size := size + self._sizes[link]) >= BYTES_AT_ONCE:
                break
        return part

    def _delete(self, number: int, part: list[Link], view: View) -> list[Link] | None:
        """Those of `part` that it deleted; None if so much has moved that marking must go on while writers work."""
        records = view.txn_records
        if records.state.collector != number:
            raise ConflictError("this gc has stopped, because another one, or a rescue, has begun")
        self._marker.add(moved := _take_journal(records, BLOCKS_AT_ONCE))
        self._is_marking = True
        is_marked = self._marker.advance(view, MARKING_SECONDS)
        self._is_marking = False
        if not is_marked or len(moved) == BLOCKS_AT_ONCE:
            return None
        spared = leases.leased(view.folder).difference(link for link in part if link in self._versions)
        garbage = [link for link in part if not self._is_kept(link) and link not in spared]
        for link in self._marker.skipped_to.intersection(garbage):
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
