"""A remote in a bucket or a shared folder: packs of blocks, an index into the packs, and a log for each ref."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice

from gradstore.blocks.database import BadBlockError, verify_block
from gradstore.blocks.remote import packs
from gradstore.blocks.remote.index import MAX_SEGMENT_ROWS, Index, Location, Segment, content_name
from gradstore.blocks.remote.objects import Objects, RangeReader
from gradstore.blocks.remote.reflog import RefLog, RefUpdate
from gradstore.errors import CorruptError, natural, parsing, typed
from gradstore.history.walk import Progress
from gradstore.ipld.link import LINK_BYTES, Block, Link
from gradstore.runtime.cache import Cache
from gradstore.transfer.external import RefPush, Remote, RemoteRef
from gradstore.transfer.report import Totals

EXACT_NODE_READS = 200  # more than a bisection of two long runs takes
SMALL_PUSH_BYTES = 1 << 20  # sending this much again is faster than looking it up in the index
LOCATED_AT_ONCE = 256
_LOCATION_CACHE_BYTES = 16 << 20


class ObjectStoreRemote(Remote):
    def __init__(self, objects: Objects, exact_reads: int = EXACT_NODE_READS) -> None:
        """After `exact_reads` nodes, the caller is assumed to be walking a history, and nodes are read ahead."""
        self._objects, self._log, self._reader = objects, RefLog(objects), RangeReader(objects)
        self._exact_reads = exact_reads
        super().__init__(objects.where)

    def reset(self) -> None:
        super().reset()
        self._index, self._segments = Index(self._reader), dict[str, list[Segment]]()
        self._locations: Cache[Location] = Cache(_LOCATION_CACHE_BYTES)
        self.cache.clear()

    def exists(self) -> bool:
        return bool(self._objects.names("refs") or self._objects.names("log"))

    def ref_names(self) -> list[str]:
        return self._log.names()

    def read_ref(self, name: str) -> RemoteRef | None:
        if not (update := self._log.read(name)):
            return None
        with parsing("the ref", repr(name), "of", self.where):
            nodes = {Link.to_node(typed(node, bytes)): node for node in update.value["outlines"]}
            ref = RemoteRef(typed(update.value["tip"], Link), nodes, update)
            segments, _ = _segments_of(update), typed(update.value["expired"], bytes)
        self._segments[name] = segments
        self._index.segments = list(dict.fromkeys(chain(segments, *self._segments.values())))
        self.outlines |= nodes
        return ref

    def expired_versions(self, ref: RemoteRef) -> set[Link]:
        if not (name := ref.update.value["expired"]):
            return set()
        if content_name(data := bytes(self._reader.read(path := f"expired/{name.hex()}"))) != name:
            raise CorruptError(f"{path} in {self.where} is damaged")
        return {Link(data[at : at + LINK_BYTES]) for at in range(0, len(data), LINK_BYTES)}

    def size(self, link: Link) -> int | None:
        if not self._find(link):  # a bare CID could belong to any ref, so load every ref's index
            self._read_all_refs()
        return location.length if (location := self._find(link)) else None

    def is_expired(self, version: Link) -> bool:
        return bool((location := self._find(version)) and location.expired)

    def ending_in(self, ending: bytes) -> list[Link]:
        self._read_all_refs()
        found = (Link.to_node(bytes(self._bytes_at(location))) for location in self._index.ending_in(ending))
        return [link for link in dict.fromkeys(found) if link.binary.endswith(ending)]

    def read_block(self, link: Link) -> memoryview:
        self._exact_reads -= link.is_node
        self._reader.reads_ahead = self._exact_reads < 0
        if not (location := self._find(link)):
            raise BadBlockError(link, f"missing from {self.where}")
        return verify_block(link, self._bytes_at(location, link.is_node), self.where)

    def fetch(self, links: Iterable[Link]) -> Iterator[Block]:
        return packs.download(self._reader, self._locate(iter(links)))

    def faults(self) -> list[str]:
        return [*super().faults(), *self._index.faults()]

    def confirm(self, ref: RemoteRef, totals: Totals) -> None:
        self._log.publish(ref.update.name)

    def send(self, push: RefPush, totals: Totals, progress: Progress) -> bool:
        outgoing, base = push.outgoing, push.old  # the ref whose index the new one extends
        if not base and push.related_ref:
            with suppress(CorruptError):  # damage in another history must not block this push
                base = self.read_ref(push.related_ref)
        nodes = [link for link in outgoing.blocks if link.is_node]
        kinds = [outgoing.versions, nodes, [link for link in outgoing.blocks if not link.is_node]]
        # A missing block gets size 0 here, and raises when it is read for its pack.
        sizes = push.source.read(lambda view: {link: view.size(link) or 0 for link in chain(*kinds)})
        present = self._index.find_all(sizes) if sum(sizes.values()) > SMALL_PUSH_BYTES else {}
        missing = [{link: sizes[link] for link in links if link not in present} for links in kinds]
        done, total = 0, sum(sum(each.values()) for each in missing)
        locations: dict[Link, Location] = {}
        for pack, was_sent in packs.upload(self._objects, push.source, missing):
            locations |= pack
            lengths = [location.length for location in pack.values()]
            totals.add_blocks(lengths if was_sent else [])
            progress(done := done + sum(lengths), total)
        for link in outgoing.versions:
            if link in locations or (present[link].expired and link not in outgoing.expired):
                locations[link] = (locations.get(link) or present[link])._replace(expired=link in outgoing.expired)
        segments = self._index.extend(_segments_of(base.update) if base else [], locations)
        # A partial history can find the base's versions in the shared index, so it needs the base's outlines too.
        left_out = {**(base.outlines if base else {}), **outgoing.outlines}
        value = {
            "tip": push.tip,
            "expired": self._write_expired(push.expired, base),
            "outlines": [left_out[link] for link in sorted(left_out.keys() - outgoing.versions)],
            "index": [list(segment) for segment in segments],
        }
        return self._log.swap(push.name, push.old.update if push.old else None, value)

    def _write_expired(self, versions: set[Link], base: RemoteRef | None) -> bytes:
        """Store the list of expired versions unless `base` has the same one. Return its name, or b"" if it is empty."""
        name = content_name(data := b"".join(sorted(link.binary for link in versions))) if versions else b""
        if name and not (base and base.update.value["expired"] == name):
            self._objects.write(f"expired/{name.hex()}", data)
        return name

    def _locate(self, links: Iterator[Link]) -> Iterator[tuple[Link, Location]]:
        """Look links up in growing batches, so that the first download starts early."""
        count = 16
        while batch := list(islice(links, count)):
            locations, count = self._index.find_all(batch), min(2 * count, LOCATED_AT_ONCE)
            if lost := next((link for link in batch if link not in locations), None):
                raise BadBlockError(lost, f"missing from {self.where}")
            yield from ((link, locations[link]) for link in batch)

    def _find(self, link: Link) -> Location | None:
        if not (location := self._locations.get(link)) and (location := self._index.find(link)):
            self._locations.add(link, location, 0)
        return location

    def _bytes_at(self, location: Location, is_node: bool = False) -> memoryview:
        read = self._reader.read_cached if is_node else self._reader.read
        return read(packs.path_of(location.pack), location.offset, location.length)

    def _read_all_refs(self) -> None:
        for name in self.ref_names():
            self.read_ref(name)


def _segments_of(update: RefUpdate) -> list[Segment]:
    segments = [Segment(typed(name, bytes), natural(rows)) for name, rows in update.value["index"]]
    if any(segment.rows > MAX_SEGMENT_ROWS for segment in segments):
        raise ValueError(f"an index segment declares more than {MAX_SEGMENT_ROWS} rows")
    return segments
