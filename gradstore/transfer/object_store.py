"""A remote in a bucket or a shared folder: packs of blocks, an index into the packs, and a log for each ref."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import TypeVar

from gradstore.blocks.database import BadBlockError, verify_block
from gradstore.blocks.remote import packs
from gradstore.blocks.remote.generations import condemned_packs, current_generation
from gradstore.blocks.remote.index import Index, Location
from gradstore.blocks.remote.objects import LostObjectError, RangeReader, Storage
from gradstore.blocks.remote.ref_state import RefState, read_expired, write_expired
from gradstore.blocks.remote.reflog import RefLog
from gradstore.errors import CorruptError
from gradstore.history.walk import Progress
from gradstore.ipld.link import Block, Link
from gradstore.runtime.cache import Cache
from gradstore.runtime.mutex import Mutex
from gradstore.transfer.external import RefPush, Remote, RemoteRef
from gradstore.transfer.report import Totals

T = TypeVar("T")

EXACT_NODE_READS = 200  # more than a bisection of two long runs takes
SMALL_PUSH_BYTES = 1 << 20  # sending this much again is faster than looking it up in the index
LOCATED_AT_ONCE = 256
_LOCATION_CACHE_BYTES = 16 << 20


class ObjectStoreRemote(Remote):
    def __init__(self, objects: Storage, exact_reads: int = EXACT_NODE_READS) -> None:
        """After `exact_reads` nodes, the caller is assumed to be walking a history, and nodes are read ahead."""
        self.objects, self._log, self._reader = objects, RefLog(objects), RangeReader(objects)
        self._exact_reads = exact_reads
        self._sweeps, self._reloading = 0, Mutex()
        self._uploads: dict[Link, Location] = {}  # of attempts that failed to move the ref
        self._uploads_generation = 0
        super().__init__(objects.where)

    def reset(self) -> None:
        super().reset()
        self._index, self._states = Index(self._reader), dict[str, RefState]()
        self._locations: Cache[Location] = Cache(_LOCATION_CACHE_BYTES)
        self.cache.clear()

    def exists(self) -> bool:
        """Whether a push has been made or begun."""
        return any(map(self.objects.names, ("refs", "log", "gc", "packs")))

    def ref_names(self) -> list[str]:
        return self._log.names()

    def read_ref(self, name: str) -> RemoteRef | None:
        before, segments = self._states.get(name), []
        if update := self._log.read(name):
            self._states[name] = state = RefState.of(update, self.where)
            self.outlines |= state.outlines
            segments = state.segments
        else:
            self._states.pop(name, None)
        others = (each.segments for each in list(self._states.values()))
        known, self._index.segments = set(self._index.segments), list(dict.fromkeys(chain(segments, *others)))
        if known != set(self._index.segments):
            self._locations = Cache(_LOCATION_CACHE_BYTES)
        if before and not (update and before.expired == state.expired and set(before.segments) <= set(segments)):
            self._sweeps += 1
        return RemoteRef(state.tip, state.outlines, update) if update else None

    def sweeps(self) -> int:
        """Read the known refs again, and count how often one has let go of objects, which a gc may then delete."""
        with self._reloading:
            for name in list(self._states):
                with suppress(CorruptError):
                    self.read_ref(name)
            return self._sweeps

    def expired_versions(self, ref: RemoteRef) -> set[Link]:
        return read_expired(self._reader, RefState.of(ref.update, self.where).expired)

    def size(self, link: Link) -> int | None:
        if not self._find(link):  # a bare CID could belong to any ref, so load every ref's index
            self._read_all_refs()
        return location.length if (location := self._find(link)) else None

    def is_expired(self, version: Link) -> bool:
        return bool((location := self._find(version)) and location.expired)

    def ending_in(self, ending: bytes) -> list[Link]:
        self._read_all_refs()
        nodes = self._despite_gc(lambda: [bytes(self._bytes_at(each)) for each in self._index.ending_in(ending)])
        return [link for link in dict.fromkeys(map(Link.to_node, nodes)) if link.binary.endswith(ending)]

    def read_block(self, link: Link) -> memoryview:
        self._exact_reads -= link.is_node
        self._reader.reads_ahead = self._exact_reads < 0

        def read() -> memoryview:
            if not (location := self._find(link)):
                raise BadBlockError(link, f"missing from {self.where}")
            return verify_block(link, self._bytes_at(location, link.is_node), self.where)

        return self._despite_gc(read)

    def fetch(self, links: Iterable[Link]) -> Iterator[Block]:
        return packs.download(self._reader, self._locate(iter(links)))

    def faults(self) -> list[str]:
        while True:
            of_refs, sweeps = super().faults(), self._sweeps
            if not (of_index := list(self._index.faults())) or self.sweeps() == sweeps:
                return of_refs + of_index

    def confirm(self, ref: RemoteRef, totals: Totals) -> None:
        self._log.publish(ref.update.name)

    def send(self, push: RefPush, totals: Totals, progress: Progress) -> bool:
        base, generation = self._base_and_generation(push)
        self._index.segments = base.segments if base else []
        locations = self._upload(push, generation, totals, progress)
        segments = self._index.extend(base.segments if base else [], locations, generation)
        expired = write_expired(self.objects, push.expired, generation, base.expired if base else b"")
        # A partial history can find the base's versions in the shared index, so it needs the base's outlines too.
        left_out = {**(base.outlines if base else {}), **push.outgoing.outlines}
        left_out = {link: left_out[link] for link in left_out.keys() - push.outgoing.versions}
        previous = push.old.update if push.old else self._log.last_read(push.name)
        if not push.old:
            if not previous:
                self._log.announce(push.name)
            elif previous.value is not None:  # another push has created the ref
                return False
            if current_generation(self.objects) != generation:  # that gc may not have seen the ref, so cannot fence it
                return False
        state = RefState(push.tip, expired, left_out, segments, generation, base.policy if base and push.old else b"")
        if not self._log.swap(push.name, previous, state.to_value()):
            return False
        self._uploads.clear()
        return True

    def _base_and_generation(self, push: RefPush) -> tuple[RefState | None, int]:
        """The ref whose index the push extends, and the generation in which the push writes."""
        if push.old:
            return (old := RefState.of(push.old.update, self.where)), old.generation
        generation = current_generation(self.objects)
        with suppress(CorruptError):  # damage in another history must not block this push
            related = self.read_ref(push.related_ref) if push.related_ref else None
            # Until a running gc has fenced a ref, it may still delete objects that the ref names.
            if related and (state := RefState.of(related.update, self.where)).generation == generation:
                return state, generation
        return None, generation

    def _upload(self, push: RefPush, generation: int, totals: Totals, progress: Progress) -> dict[Link, Location]:
        """Upload the blocks that the index lacks, and return the rows to add to it."""
        outgoing = push.outgoing
        nodes = [link for link in outgoing.blocks if link.is_node]
        kinds = [outgoing.versions, nodes, [link for link in outgoing.blocks if not link.is_node]]
        # A missing block gets size 0 here, and raises when it is read for its pack.
        sizes = push.source.read(lambda view: {link: view.size(link) or 0 for link in chain(*kinds)})
        present = self._index.find_all(sizes) if sum(sizes.values()) > SMALL_PUSH_BYTES else {}
        condemned = condemned_packs(self.objects, self._uploads_generation, generation) if self._uploads else set()
        self._uploads = {link: location for link, location in self._uploads.items() if location.pack not in condemned}
        self._uploads_generation = generation
        at_hand = present.keys() | self._uploads.keys()
        missing = [{link: sizes[link] for link in links if link not in at_hand} for links in kinds]
        done, total = 0, sum(sum(each.values()) for each in missing)
        for pack, was_sent in packs.upload(self.objects, push.source.borrow, missing, generation):
            self._uploads |= pack
            lengths = [location.length for location in pack.values()]
            totals.add_blocks(lengths if was_sent else [])
            progress(done := done + sum(lengths), total)
        locations = {link: self._uploads[link] for link in sizes if link not in present}
        for link in outgoing.versions:
            if link in locations or (present[link].expired and link not in outgoing.expired):
                locations[link] = (locations.get(link) or present[link])._replace(expired=link in outgoing.expired)
        return locations

    def _locate(self, links: Iterator[Link]) -> Iterator[tuple[Link, Location]]:
        """Look links up in growing batches, so that the first download starts early."""
        count = 16
        while batch := list(islice(links, count)):
            locations, count = self._index.find_all(batch), min(2 * count, LOCATED_AT_ONCE)
            if lost := next((link for link in batch if link not in locations), None):
                raise BadBlockError(lost, f"missing from {self.where}")
            yield from ((link, locations[link]) for link in batch)

    def _find(self, link: Link) -> Location | None:
        cache = self._locations  # `read_ref` replaces it, so that a location from an old index cannot enter the new one
        if not (location := cache.get(link)) and (location := self._despite_gc(lambda: self._index.find(link))):
            cache.add(link, location, 0)
        return location

    def _despite_gc(self, read: Callable[[], T]) -> T:
        """A gc moves blocks to new packs. If `read` finds an object gone, it is repeated with the refs' new index."""
        while True:
            sweeps = self._sweeps
            try:
                return read()
            except LostObjectError:
                if self.sweeps() == sweeps:
                    raise

    def _bytes_at(self, location: Location, is_node: bool = False) -> memoryview:
        read = self._reader.read_cached if is_node else self._reader.read
        return read(packs.path_of(location.pack), location.offset, location.length)

    def _read_all_refs(self) -> None:
        for name in self.ref_names():
            self.read_ref(name)
