"""A remote in a bucket or a shared folder: packs, their index, and a log for each ref."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice

from gradstore.blocks.database import BadBlockError, Database
from gradstore.blocks.remote import packs
from gradstore.blocks.remote.index import Index, Place, Segment, name_of
from gradstore.blocks.remote.objects import Objects
from gradstore.blocks.remote.ranges import Ranges
from gradstore.blocks.remote.reflog import Entry, RefLog
from gradstore.errors import CorruptError, natural, parsing, typed
from gradstore.history.walk import Progress
from gradstore.ipld.link import LINK_BYTES, Block, Link
from gradstore.runtime.cache import Cache
from gradstore.transfer.remote import Remote, RemoteRef, Shipment
from gradstore.transfer.report import Tally

SEEKING_NODES = 200  # more than a bisection of two long runs reads
UNASKED_BYTES = 1 << 20  # so little is sent again faster than the index is asked
LOCATED_AT_ONCE = 256
_PLACES_BYTES = 16 << 20


class Packed(Remote):
    def __init__(self, objects: Objects, seeking_nodes: int = SEEKING_NODES) -> None:
        self._objects, self._log, self._ranges = objects, RefLog(objects), Ranges(objects)
        self._seeking_nodes = seeking_nodes
        super().__init__(objects.where)

    def forget(self) -> None:
        super().forget()
        self._index, self._segments = Index(self._ranges), dict[str, list[Segment]]()
        self._places: Cache[Place] = Cache(_PLACES_BYTES)
        self.cache.clear()

    def exists(self) -> bool:
        return bool(self._objects.names("refs") or self._objects.names("log"))

    def names(self) -> list[str]:
        return self._log.names()

    def ref(self, name: str) -> RemoteRef | None:
        if not (entry := self._log.read(name)):
            return None
        with parsing("the ref", repr(name), "of", self.where):
            nodes = {Link.to_node(typed(node, bytes)): node for node in entry.value["outlines"]}
            ref = RemoteRef(typed(entry.value["tip"], Link), nodes, entry)
            segments, _ = _segments_in(entry), typed(entry.value["expired"], bytes)
        self._segments[name] = segments
        self._index.segments = list(dict.fromkeys(chain(segments, *self._segments.values())))
        self.outlines |= nodes
        return ref

    def expired(self, ref: RemoteRef) -> set[Link]:
        if not (name := ref.entry.value["expired"]):
            return set()
        if name_of(data := bytes(self._ranges.exactly(path := f"expired/{name.hex()}"))) != name:
            raise CorruptError(f"{path} in {self.where} is damaged")
        return {Link(data[at : at + LINK_BYTES]) for at in range(0, len(data), LINK_BYTES)}

    def size(self, link: Link) -> int | None:
        if not self._find(link):  # a bare CID does not say whose it is
            self._read_all_refs()
        return place.length if (place := self._find(link)) else None

    def is_expired(self, version: Link) -> bool:
        return bool((place := self._find(version)) and place.expired)

    def ending_in(self, ending: bytes) -> list[Link]:
        self._read_all_refs()
        found = (Link.to_node(bytes(self._bytes_at(place))) for place in self._index.ending_in(ending))
        return [link for link in dict.fromkeys(found) if link.binary.endswith(ending)]

    def read_block(self, link: Link) -> memoryview:
        self._seeking_nodes -= link.is_node
        self._ranges.by_pages = self._seeking_nodes < 0
        if not (place := self._find(link)):
            raise BadBlockError(link, f"missing from {self.where}")
        return packs.checked(link, self._bytes_at(place, link.is_node), self.where)

    def fetch(self, links: Iterable[Link]) -> Iterator[Block]:
        return packs.download(self._ranges, self._located(iter(links)))

    def faults(self) -> list[str]:
        return [*super().faults(), *self._index.faults()]

    def confirm(self, name: str, ref: RemoteRef, tally: Tally) -> None:
        self._log.publish(name)

    def send(self, shipment: Shipment, tally: Tally, progress: Progress) -> bool:
        cargo, was = shipment.cargo, shipment.was
        model = was or self._relative(shipment)
        kinds = [cargo.versions, *([link for link in cargo.held if link.is_node == each] for each in (True, False))]
        sizes = [_sizes(shipment.source, links) for links in kinds]
        total = sum(sum(each.values()) for each in sizes)
        there = self._index.find_all(chain(*kinds)) if total > UNASKED_BYTES else {}
        lacking = [{link: size for link, size in each.items() if link not in there} for each in sizes]
        done, total = 0, sum(sum(each.values()) for each in lacking)

        def sent(pack: packs.Sizes, was_sent: bool) -> None:
            nonlocal done
            tally.count(pack.values() if was_sent else ())
            progress(done := done + sum(pack.values()), total)

        places = packs.upload(self._objects, shipment.source, lacking, sent)
        for link in cargo.versions:
            if link in places or (there[link].expired and link not in cargo.expired):
                places[link] = (places.get(link) or there[link])._replace(expired=link in cargo.expired)
        segments = self._index.extended(_segments_in(model.entry) if model else [], places)
        # A partial history may come upon the model's versions in the index, so their outlines stay too.
        left_out = {**(model.outlines if model else {}), **cargo.outlines}
        value = {
            "tip": shipment.tip,
            "expired": self._write_expired(shipment.expired, model),
            "outlines": [left_out[link] for link in sorted(left_out.keys() - cargo.versions)],
            "index": [list(segment) for segment in segments],
        }
        return self._log.swap(shipment.name, was.entry if was else None, value)

    def _relative(self, shipment: Shipment) -> RemoteRef | None:
        with suppress(CorruptError):  # damage in another history must not hold this one back
            return self.ref(shipment.relative) if shipment.relative else None
        return None

    def _write_expired(self, versions: set[Link], model: RemoteRef | None) -> bytes:
        """The name of their list, which is empty if there are none."""
        name = name_of(data := b"".join(sorted(link.binary for link in versions))) if versions else b""
        if name and not (model and model.entry.value["expired"] == name):
            self._objects.write(f"expired/{name.hex()}", data)
        return name

    def _located(self, links: Iterator[Link]) -> Iterator[tuple[Link, Place]]:
        count = 16
        while some := list(islice(links, count)):
            places, count = self._index.find_all(some), min(2 * count, LOCATED_AT_ONCE)
            if lost := next((link for link in some if link not in places), None):
                raise BadBlockError(lost, f"missing from {self.where}")
            yield from ((link, places[link]) for link in some)

    def _find(self, link: Link) -> Place | None:
        if not (place := self._places.get(link)) and (place := self._index.find(link)):
            self._places.add(link, place, 0)
        return place

    def _bytes_at(self, place: Place, is_node: bool = False) -> memoryview:
        read = self._ranges.around if is_node else self._ranges.exactly
        return read(packs.path_of(place.pack), place.offset, place.length)

    def _read_all_refs(self) -> None:
        for name in self.names():
            self.ref(name)


def _segments_in(entry: Entry) -> list[Segment]:
    return [Segment(typed(name, bytes), natural(rows)) for name, rows in entry.value["index"]]


def _sizes(source: Database, links: Sequence[Link]) -> dict[Link, int]:
    """A block that is lost is met again when it is read."""
    return source.read(lambda view: {link: view.size(link) or 0 for link in links})
