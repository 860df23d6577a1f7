"""The index of a remote: it maps each block to a byte range of a pack. Each ref has a few immutable *segments*.

A segment is a sorted hash table with linear probing, so that one short range read finds a block. Each row is at, or
soon after, the *home* position that its key determines. A third of the rows are empty. docs/format.md has the layout.
"""

import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from gradstore.blocks.remote.generations import NAME_BYTES, content_name
from gradstore.blocks.remote.objects import RangeReader
from gradstore.errors import CorruptError
from gradstore.ipld.link import MAX_BLOCK_BYTES, Link
from gradstore.runtime.threads import overlapped

MAX_SEGMENT_ROWS = 1 << 20  # bounds the memory and the time of a merge
WINDOW_ROWS = 12  # per range read
SMALL_SEGMENT_BYTES = 1 << 13
REQUEST_BYTES = 1 << 16  # one more request costs about as much time as reading this many bytes

_FIELDS = struct.Struct(f"<16s{NAME_BYTES}s2I?")
_ROW_BYTES = _FIELDS.size + 4  # the key and a `Location`, followed by their CRC-32
_EMPTY = bytes(_ROW_BYTES)


class Location(NamedTuple):
    pack: bytes
    offset: int
    length: int
    expired: bool = False
    """For a version node: whether the version was pushed without its payload."""


class Segment(NamedTuple):
    name: bytes
    """The `content_name` of the segment's bytes."""
    rows: int
    """The number of non-empty rows."""

    @property
    def path(self) -> str:
        return f"index/{self.name.hex()}"

    @property
    def nbytes(self) -> int:
        """The approximate size."""
        return self.rows * 3 // 2 * _ROW_BYTES


def key_of(link: Link) -> bytes:
    """The CID's last 16 bytes, reversed, so that a lookup by CID suffix is a prefix search."""
    return link.binary[:-17:-1]


def _home(key: bytes, rows: int) -> int:
    return int.from_bytes(key[:4]) * (rows * 3 // 2) >> 32


def _table(locations: Mapping[bytes, Location]) -> bytes:
    table = bytearray()
    for key in sorted(locations):
        fields = _FIELDS.pack(key, *locations[key])
        table += bytes(max(_home(key, len(locations)) * _ROW_BYTES - len(table), 0))
        table += fields + zlib.crc32(fields).to_bytes(4, "little")
    return bytes(table + _EMPTY * max(len(locations) * 3 // 2 - len(table) // _ROW_BYTES, 1))


class Index:
    """Searches the segments of the refs that have been read, starting with the segment of the last hit."""

    def __init__(self, reader: RangeReader) -> None:
        self._reader = reader
        self.segments: list[Segment] = []

    def find(self, link: Link) -> Location | None:
        key, found = key_of(link), None
        for segment in (segments := self.segments):
            for found in self._matches(segment, key):
                if not found.expired:  # otherwise go on, since a later push may have added the payload
                    if segment is not segments[0] and self.segments is segments:
                        self.segments = [segment, *(each for each in segments if each is not segment)]
                    return found
        return found

    def find_all(self, links: Iterable[Link]) -> dict[Link, Location]:
        """Locate those of `links` that the remote has. A segment is read whole if that is faster than probing it."""
        found: dict[Link, Location] = {}
        wanted = list(links)
        for segment in self.segments:
            if not wanted:
                break
            if segment.nbytes <= REQUEST_BYTES * len(wanted):
                self._whole(segment)
            apply: Callable[..., Iterable[Location | None]] = map if self._is_cheap(segment) else overlapped
            locations = apply(partial(self._first, segment), wanted)
            found |= {link: location for link, location in zip(wanted, locations, strict=True) if location}
            wanted = [link for link in wanted if link not in found or found[link].expired]
        return found

    def ending_in(self, ending: bytes) -> list[Location]:
        """The blocks whose binary CID ends in `ending`, which must have at least four bytes."""
        return [location for segment in self.segments for location in self._matches(segment, ending[::-1])]

    def extend(self, segments: Sequence[Segment], new: Mapping[Link, Location], generation: int = 0) -> list[Segment]:
        """Write segments for the `new` blocks, and return the ref's new list of segments.

        If three old segments have similar sizes, they are merged in. That keeps the number of segments
        logarithmic, while a push reads at most three.
        """
        kept, locations = sorted(segments, key=lambda each: each.rows), dict[bytes, Location]()
        for at in range(len(kept) - 2 if new else 0):
            small, middle, large = (each.rows for each in kept[at : at + 3])
            if large <= 2 * (small + middle) and small + middle + large + len(new) <= MAX_SEGMENT_ROWS:
                for segment in kept[at : at + 3]:
                    locations |= {key: row for key, row in self.rows(segment) if not (row.expired and key in locations)}
                del kept[at : at + 3]
                break
        for link, location in new.items():
            if not location.expired or key_of(link) not in locations:
                locations[key_of(link)] = location
        rows = iter(locations.items())
        while part := dict(islice(rows, MAX_SEGMENT_ROWS)):
            kept.append(segment := Segment(content_name(table := _table(part), generation), len(part)))
            self._reader.objects.write(segment.path, table)
        return kept

    def rows(self, segment: Segment) -> Iterator[tuple[bytes, Location]]:
        """Every key of a segment with its location, after the whole segment has been checked."""
        table = self._whole(segment)
        rows = (self._row(segment, table[at : at + _ROW_BYTES]) for at in range(0, len(table), _ROW_BYTES))
        return filter(None, rows)

    def faults(self) -> Iterator[str]:
        for segment in self.segments:
            try:
                self._whole(segment)
            except CorruptError as error:
                yield str(error)

    def _is_cheap(self, segment: Segment) -> bool:
        """Whether to search the segment through the cache, instead of with one request per lookup."""
        return self._reader.reads_ahead or segment.nbytes <= SMALL_SEGMENT_BYTES or self._reader.has_whole(segment.path)

    def _whole(self, segment: Segment) -> memoryview:
        def check(data: memoryview) -> None:
            if content_name(data) != segment.name[:NAME_BYTES]:
                raise self._damaged(segment)

        return self._reader.read_whole(segment.path, check)

    def _first(self, segment: Segment, link: Link) -> Location | None:
        return next(self._matches(segment, key_of(link)), None)

    def _matches(self, segment: Segment, key_prefix: bytes) -> Iterator[Location]:
        position, last = _home(key_prefix, segment.rows) * _ROW_BYTES, b""
        while True:
            window = self._reader.read_cached(segment.path, position, WINDOW_ROWS * _ROW_BYTES, self._is_cheap(segment))
            for at in range(0, WINDOW_ROWS * _ROW_BYTES, _ROW_BYTES):
                if not (row := self._row(segment, window[at : at + _ROW_BYTES])):
                    return
                if row[0] <= last:
                    raise self._damaged(segment)
                if (last := row[0]).startswith(key_prefix):
                    yield row[1]
                if last >= key_prefix.ljust(len(last), b"\xff"):
                    return
            position += WINDOW_ROWS * _ROW_BYTES

    def _row(self, segment: Segment, row: memoryview) -> tuple[bytes, Location] | None:
        if (data := bytes(row)) == _EMPTY:
            return None
        if len(data) != _ROW_BYTES or zlib.crc32(data[:-4]).to_bytes(4, "little") != data[-4:]:
            raise self._damaged(segment)
        key, *fields = _FIELDS.unpack_from(data)
        if (location := Location(*fields)).length > MAX_BLOCK_BYTES:
            raise self._damaged(segment)
        return key, location

    def _damaged(self, segment: Segment) -> CorruptError:
        return CorruptError(f"{segment.path} in {self._reader.objects.where} is damaged")
