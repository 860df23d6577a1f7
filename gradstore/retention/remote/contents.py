"""One ref of a remote with its whole index in memory: find the blocks that it needs, and rewrite its index to those."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from gradstore.blocks.database import BadBlockError, Database, RecordReader, verify_block
from gradstore.blocks.remote import packs
from gradstore.blocks.remote.generations import current_generation
from gradstore.blocks.remote.index import Index, Location, Segment, key_of
from gradstore.blocks.remote.objects import Objects, RangeReader
from gradstore.blocks.remote.ref_state import RefState, read_expired, write_expired
from gradstore.blocks.remote.reflog import RefLog, RefUpdate
from gradstore.errors import ConflictError, CorruptError
from gradstore.history.version_records import EXPIRED, OUTLINES
from gradstore.ipld.link import Link
from gradstore.retention.marking import Marker

T = TypeVar("T")


class RefContents(Database):
    """A database of one ref's blocks. It never uses another ref's index, since each ref must be complete by itself."""

    def __init__(self, reader: RangeReader, update: RefUpdate) -> None:
        super().__init__(reader.objects.where)
        self._reader, self._index, self._update = reader, Index(reader), update
        self.state = RefState.of(update, self.where)
        self.packs: set[bytes] = set()
        """Every pack that the index names, whether or not the ref needs a block of it."""
        self._rows: dict[bytes, Location] = {}
        self._load(self.state.segments)
        self._marker = Marker(self)

    def needed(self, expiring: Collection[Link] = ()) -> dict[Link, Location]:
        """Locate the blocks that the ref needs, if the versions `expiring` expire."""
        self._treat_as_expired(expiring)
        return self._mark()

    @property
    def versions(self) -> set[Link]:
        """The versions that `needed` has found."""
        return self._marker.versions - self._marker.outlines

    def expire(self, log: RefLog, versions: Collection[Link], policy: bytes) -> bool:
        """Release the payloads of `versions`, and store `policy`. Returns False if another change came first."""
        if not versions and policy == self.state.policy:
            return True
        self._treat_as_expired(versions)
        listed = read_expired(self._reader, self.state.expired).union(versions)
        expired = write_expired(self._reader.objects, listed, self.state.generation, self.state.expired)
        return bool(self.rewrite(log, {}, expired=expired, policy=policy))

    def rewrite(self, log: RefLog, moved: Mapping[Link, Location], **changes: Any) -> list[Segment] | None:
        """Give the ref an index of only the blocks that it needs, with those in `moved` at their new locations.

        `changes` are for the other fields of its state. Returns the new segments. Steps that are pushed meanwhile are
        taken in, but any other change to the ref makes this give up and return None.
        """
        first, expiring = self.state, self._marker.as_expired
        segments, written = list[Segment](), set[Link]()
        while True:
            rows = {
                link: moved.get(link, location)._replace(expired=location.expired or link in expiring)
                for link, location in self._mark(written).items()
            }
            segments = self._index.extend(segments, rows, first.generation)
            written.update(rows)
            state = self.state._replace(segments=segments, **changes)
            if log.swap(self._update.name, self._update, state.to_value()):
                return segments
            if not (update := log.read(self._update.name)):
                return None
            if (state := RefState.of(update, self.where))._replace(tip=first.tip, segments=first.segments) != first:
                return None
            self._load(segment for segment in state.segments if segment not in self.state.segments)
            self._update, self.state = update, state

    def locate(self, link: Link) -> Location | None:
        return self._rows.get(key_of(link))

    def size(self, link: Link) -> int | None:
        return location.length if (location := self.locate(link)) else None

    def borrow(self, links: Sequence[Link], use: Callable[[list[memoryview]], T]) -> T:
        blocks = []
        for link in links:
            location = self._require(link)
            data = self._reader.read_cached(packs.path_of(location.pack), location.offset, location.length, True)
            blocks.append(verify_block(link, data, self.where))
        return use(blocks)

    def records(self, work: Callable[[RecordReader], T]) -> T:
        return work(_VersionRecords(self))

    def _load(self, segments: Iterable[Segment]) -> None:
        for segment in segments:
            for key, location in self._index.rows(segment):
                self.packs.add(location.pack)
                if key not in self._rows or (self._rows[key].expired and not location.expired):
                    self._rows[key] = location

    def _treat_as_expired(self, versions: Collection[Link]) -> None:
        """Mark afresh, unless the marks so far were made with the same versions counted as expired."""
        if versions != self._marker.as_expired:
            self._marker = Marker(self)
            self._marker.as_expired = versions

    def _mark(self, known: Collection[Link] = ()) -> dict[Link, Location]:
        """Mark from the current tip, and locate the marked blocks that are not in `known`."""
        marker, roots = self._marker, [self.state.tip]
        while roots:  # a version beyond a gap in a partial history is kept whole, as a skip link needs its node
            marker.add(roots)
            marker.finish()
            roots = [link for link in marker.skipped_to - marker.versions if self.has(link)]
        return {link: self._require(link) for link in marker.live.difference(known, marker.outlines)}

    def _require(self, link: Link) -> Location:
        if not (location := self.locate(link)):
            raise BadBlockError(link, f"missing from the ref {self._update.name!r} of {self.where}")
        return location


class _VersionRecords:
    """The records of expired and left-out versions that a local store with only this ref would have."""

    def __init__(self, ref: RefContents) -> None:
        self._ref = ref

    def get(self, key: bytes) -> bytes | None:
        if key.startswith(OUTLINES.prefix) and (link := OUTLINES.version_of(key)):
            return None if self._ref.has(link) else self._ref.state.outlines.get(link)
        if key.startswith(EXPIRED.prefix) and (link := EXPIRED.version_of(key)):
            return link.binary if (location := self._ref.locate(link)) and location.expired else None
        return None

    def keys(self, prefix: bytes) -> list[bytes]:
        return list(map(OUTLINES.key, self._ref.state.outlines)) if prefix == OUTLINES.prefix else []

    def may_hold(self, prefix: bytes) -> bool:
        return prefix != OUTLINES.prefix or bool(self._ref.state.outlines)


def estimate_freed(objects: Objects, dropped: Collection[str], expiring: Mapping[str, set[Link]]) -> tuple[int, int]:
    """How many versions, and bytes of blocks, no ref needs any more after those refs are dropped or expired."""
    log, reader = RefLog(objects), RangeReader(objects)
    versions, kept_versions = set[Link](), set[Link]()
    blocks, kept_blocks = set[Location](), set[Location]()
    for update in filter(None, map(log.read, log.names())):
        ref = RefContents(reader, update)
        blocks.update((needed := ref.needed()).values())
        versions |= ref.versions
        if update.name not in dropped:
            kept_blocks.update((ref.needed(expiring[update.name]) if update.name in expiring else needed).values())
            kept_versions |= ref.versions
    freed = {location[:3] for location in blocks} - {location[:3] for location in kept_blocks}
    return len(versions - kept_versions), sum(length for _, _, length in freed)


def overtaken(objects: Objects) -> ConflictError:
    return ConflictError(f"another gc of {objects.where} has started meanwhile; try again when it has finished")


@contextmanager
def gc_as_conflict(objects: Objects) -> Iterator[None]:
    """Report a lost object as a conflict instead of damage, if another gc has started during the block."""
    generation = current_generation(objects)
    try:
        yield
    except CorruptError:
        if current_generation(objects) == generation:
            raise
        raise overtaken(objects) from None
