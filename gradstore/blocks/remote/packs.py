"""Packs: CAR files of about 16 MiB that hold a remote's blocks. Several are uploaded or downloaded at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from gradstore.blocks.database import verify_block
from gradstore.blocks.remote.generations import content_name, generation_bytes
from gradstore.blocks.remote.index import Location
from gradstore.blocks.remote.objects import Objects, RangeReader
from gradstore.ipld import car
from gradstore.ipld.link import Block, Link
from gradstore.runtime.threads import overlapped

PACK_BYTES = 16 << 20
PROBED_BYTES = 1 << 20  # sending a smaller pack again is as fast as asking whether it exists
GAP_BYTES = 1 << 18  # the most unwanted bytes between two blocks of one request
FIRST_REQUEST_BYTES = 1 << 20  # requests grow from this size, so that writing starts before whole packs have arrived

HEADER_BYTES = len(car.header([Link.to_raw(b"")]))

Sizes = Mapping[Link, int]
Borrow = Callable[[Sequence[Link], Callable[[list[memoryview]], bytes]], bytes]
"""Reads blocks, as `Database.borrow` does."""


def path_of(pack: bytes) -> str:
    return f"packs/{pack.hex()}.car"


def group(kinds: Iterable[Sizes], limit: int) -> list[dict[Link, int]]:
    """Split blocks into packs of about `limit` bytes.

    Each kind of block fills its own packs, in order, so a history that has grown since an interrupted push still
    starts with the same packs. The remainders of all kinds share a last pack if they fit.
    """
    packs, rest = [], dict[Link, int]()
    for sizes in kinds:
        pack, total = dict[Link, int](), 0
        for link, size in sizes.items():
            pack[link] = size
            if (total := total + size) >= limit:
                packs.append(pack)
                pack, total = {}, 0
        if sum(rest.values()) + total > limit:
            packs.append(rest)
            rest = {}
        rest |= pack
    return [*packs, rest] if rest else packs


def section_bytes(link: Link, size: int) -> int:
    """The room that a block takes in a pack."""
    return len(car.block_start(link, size)) + size


def upload(
    objects: Objects, borrow: Borrow, kinds: Iterable[Sizes], generation: int
) -> Iterator[tuple[dict[Link, Location], bool]]:
    """For each pack, yield its blocks' locations, and False if an interrupted push had already uploaded it."""
    return overlapped(partial(_upload, objects, borrow, generation), group(kinds, PACK_BYTES))


def _upload(objects: Objects, borrow: Borrow, generation: int, sizes: Sizes) -> tuple[dict[Link, Location], bool]:
    links = list(sizes)
    name = content_name(b"".join(link.binary for link in links) + generation_bytes(generation))
    locations, end = {}, HEADER_BYTES
    for link, size in sizes.items():
        end += section_bytes(link, size)
        locations[link] = Location(name, end - size, size)
    if end >= PROBED_BYTES and objects.size(path_of(name)) == end:
        return locations, False
    data = borrow(links, lambda blocks: b"".join(car.pieces(links[0], zip(links, blocks, strict=True))))
    objects.write(path_of(name), data)
    return locations, True


def download(reader: RangeReader, locations: Iterable[tuple[Link, Location]]) -> Iterator[Block]:
    for blocks in overlapped(partial(_download, reader), _requests(locations)):
        yield from blocks


def _requests(locations: Iterable[tuple[Link, Location]]) -> Iterator[list[tuple[Link, Location]]]:
    """Group adjacent blocks into range requests. Each kind of block has its own packs, so three groups grow at once."""
    open_runs: dict[bytes, list[tuple[Link, Location]]] = {}
    most = FIRST_REQUEST_BYTES
    for link, location in locations:
        if run := open_runs.pop(location.pack, []):
            first, last = run[0][1], run[-1][1]
            if not last.offset < location.offset <= min(last.offset + last.length + GAP_BYTES, first.offset + most):
                yield run
                run, most = [], min(most + FIRST_REQUEST_BYTES, PACK_BYTES)
        run.append((link, location))
        open_runs[location.pack] = run
        if len(open_runs) > 3:
            yield open_runs.pop(next(iter(open_runs)))
    yield from open_runs.values()


def _download(reader: RangeReader, run: Sequence[tuple[Link, Location]]) -> list[Block]:
    pack, start = run[0][1][:2]
    length = max(location.offset + location.length for _, location in run) - start
    data, where = reader.read(path_of(pack), start, length), reader.objects.where
    return [(link, verify_block(link, data[at.offset - start :][: at.length], where)) for link, at in run]
