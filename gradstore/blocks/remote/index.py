"""Where a remote's blocks lie. A ref's index is a few segments, in each of which one short read finds a block.

A segment is a table of rows, sorted by key. Keys are hashes, so each row can stand at or soon after a *home* that
follows from its key; a third of the rows are left empty for that. docs/format.md has the layout.
"""

import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from blake3 import blake3

from gradstore.blocks.remote.ranges import Ranges
from gradstore.errors import CorruptError
from gradstore.ipld.link import MAX_BLOCK_BYTES, Link
from gradstore.runtime.threads import overlapped

NAME_BYTES = 16
MAX_SEGMENT_ROWS = 1 << 20  # bounds the memory and the time of a merge
WINDOW_ROWS = 12
SMALL_SEGMENT_BYTES = 1 << 13
REQUEST_BYTES = 1 << 16  # about what could be read in the time that one more request takes

_FIELDS = struct.Struct(f"<16s{NAME_BYTES}s2I?")
_ROW_BYTES = _FIELDS.size + 4
_EMPTY = bytes(_ROW_BYTES)


class Place(NamedTuple):
    pack: bytes
    offset: int
    length: int
    expired: bool = False
    """Of a version: whether it came without its payload."""


class Segment(NamedTuple):
    name: bytes
    """The hash of its bytes."""
    rows: int
    """That are not empty."""

    @property
    def path(self) -> str:
        return f"index/{self.name.hex()}"

    @property
    def nbytes(self) -> int:
        """Roughly."""
        return self.rows * 3 // 2 * _ROW_BYTES


def name_of(data: bytes | memoryview) -> bytes:
    """Of a segment, a pack or a list."""
    return blake3(data).digest(NAME_BYTES)


def key_of(link: Link) -> bytes:
    """Reversed, so that the CIDs with a given ending lie together."""
    return link.binary[:-17:-1]


def _home(key: bytes, rows: int) -> int:
    return int.from_bytes(key[:4]) * (rows * 3 // 2) >> 32


def _table(places: Mapping[bytes, Place]) -> bytes:
    table = bytearray()
    for key in sorted(places):
        fields = _FIELDS.pack(key, *places[key])
        table += bytes(max(_home(key, len(places)) * _ROW_BYTES - len(table), 0))
        table += fields + zlib.crc32(fields).to_bytes(4, "little")
    return bytes(table + _EMPTY * max(len(places) * 3 // 2 - len(table) // _ROW_BYTES, 1))


class Index:
    """The segments of the refs that have been read. The one that answered last is asked first."""

    def __init__(self, ranges: Ranges) -> None:
        self._ranges = ranges
        self.segments: list[Segment] = []

    def find(self, link: Link) -> Place | None:
        key, found = key_of(link), None
        for segment in (segments := self.segments):
            for _, found in self._matches(segment, key):
                if not found.expired:  # or else a later push may have brought its payload
                    if segment is not segments[0] and self.segments is segments:
                        self.segments = [segment, *(each for each in segments if each is not segment)]
                    return found
        return found

    def find_all(self, links: Iterable[Link]) -> dict[Link, Place]:
        """Of those that it has. A segment is read whole where that is faster."""
        found: dict[Link, Place] = {}
        wanted = list(links)
        for segment in self.segments:
            if not wanted:
                break
            if segment.nbytes <= REQUEST_BYTES * len(wanted):
                self._whole(segment)
            apply: Callable[..., Iterable[Place | None]] = map if self._is_at_hand(segment) else overlapped
            places = apply(partial(self._first, segment), wanted)
            found |= {link: place for link, place in zip(wanted, places, strict=True) if place}
            wanted = [link for link in wanted if link not in found or found[link].expired]
        return found

    def ending_in(self, ending: bytes) -> list[Place]:
        """`ending` has four bytes or more."""
        found = (self._matches(each, ending[::-1]) for each in self.segments)
        return [place for matches in found for _, place in matches]

    def extended(self, segments: Sequence[Segment], new: Mapping[Link, Place]) -> list[Segment]:
        """Write segments for `new`, and return all that a ref then has.

        Three of like size are merged in, so that their number stays logarithmic and a push reads at most three.
        """
        kept, places = sorted(segments, key=lambda each: each.rows), dict[bytes, Place]()
        for at in range(len(kept) - 2 if new else 0):
            small, middle, large = (each.rows for each in kept[at : at + 3])
            if large <= 2 * (small + middle) and small + middle + large + len(new) <= MAX_SEGMENT_ROWS:
                for segment in kept[at : at + 3]:
                    places |= {key: each for key, each in self._rows(segment) if not each.expired or key not in places}
                del kept[at : at + 3]
                break
        for link, place in new.items():
            if not place.expired or key_of(link) not in places:
                places[key_of(link)] = place
        rows = iter(places.items())
        while part := dict(islice(rows, MAX_SEGMENT_ROWS)):
            kept.append(segment := Segment(name_of(table := _table(part)), len(part)))
            self._ranges.objects.write(segment.path, table)
        return kept

    def faults(self) -> Iterator[str]:
        for segment in self.segments:
            try:
                self._whole(segment)
            except CorruptError as error:
                yield str(error)

    def _is_at_hand(self, segment: Segment) -> bool:
        return self._ranges.by_pages or segment.nbytes <= SMALL_SEGMENT_BYTES or self._ranges.has_whole(segment.path)

    def _whole(self, segment: Segment) -> memoryview:
        def check(data: memoryview) -> None:
            if name_of(data) != segment.name:
                raise self._damaged(segment)

        return self._ranges.whole(segment.path, check)

    def _rows(self, segment: Segment) -> Iterator[tuple[bytes, Place]]:
        table = self._whole(segment)
        rows = (self._row(segment, table[at : at + _ROW_BYTES]) for at in range(0, len(table), _ROW_BYTES))
        return filter(None, rows)

    def _first(self, segment: Segment, link: Link) -> Place | None:
        return next((place for _, place in self._matches(segment, key_of(link))), None)

    def _matches(self, segment: Segment, start_of_key: bytes) -> Iterator[tuple[bytes, Place]]:
        position, last = _home(start_of_key, segment.rows) * _ROW_BYTES, b""
        while True:
            window = self._ranges.around(segment.path, position, WINDOW_ROWS * _ROW_BYTES, self._is_at_hand(segment))
            for at in range(0, WINDOW_ROWS * _ROW_BYTES, _ROW_BYTES):
                if not (row := self._row(segment, window[at : at + _ROW_BYTES])):
                    return
                if row[0] <= last:
                    raise self._damaged(segment)
                if (last := row[0]).startswith(start_of_key):
                    yield row
                if last >= start_of_key.ljust(len(last), b"\xff"):
                    return
            position += WINDOW_ROWS * _ROW_BYTES

    def _row(self, segment: Segment, row: memoryview) -> tuple[bytes, Place] | None:
        if (data := bytes(row)) == _EMPTY:
            return None
        if len(data) != _ROW_BYTES or zlib.crc32(data[:-4]).to_bytes(4, "little") != data[-4:]:
            raise self._damaged(segment)
        key, *fields = _FIELDS.unpack_from(data)
        if (place := Place(*fields)).length > MAX_BLOCK_BYTES:
            raise self._damaged(segment)
        return key, place

    def _damaged(self, segment: Segment) -> CorruptError:
        return CorruptError(f"{segment.path} in {self._ranges.objects.where} is damaged")
