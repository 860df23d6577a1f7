"""Packs: the CAR files in which blocks travel to an object store and back, several at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from gradstore.blocks.database import DAMAGED, BadBlockError, Database
from gradstore.blocks.remote.index import Place, name_of
from gradstore.blocks.remote.objects import Objects
from gradstore.blocks.remote.ranges import Ranges
from gradstore.ipld import car
from gradstore.ipld.link import Block, Link
from gradstore.runtime.threads import overlapped

PACK_BYTES = 16 << 20
PROBED_BYTES = 1 << 20  # a smaller pack is sent again as fast as it is asked for
GAP_BYTES = 1 << 18
FIRST_RUN_BYTES = 1 << 20  # requests grow from this, so that the disk need not wait for eight whole packs

Sizes = Mapping[Link, int]


def path_of(pack: bytes) -> str:
    return f"packs/{pack.hex()}.car"


def grouped(kinds: Iterable[Sizes], limit: int) -> list[dict[Link, int]]:
    """Each kind of block fills packs of its own, in order, so that a longer history begins with the same packs.

    What is left of them goes into the last, together if it fits.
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


def upload(
    objects: Objects, source: Database, kinds: Iterable[Sizes], sent: Callable[[Sizes, bool], None]
) -> dict[Link, Place]:
    """`sent` hears of each pack, and whether it had to be sent: an interrupted push may have left it there."""
    places: dict[Link, Place] = {}
    packs = grouped(kinds, PACK_BYTES)
    for pack, (found, was_sent) in zip(packs, overlapped(partial(_upload, objects, source), packs), strict=True):
        places |= found
        sent(pack, was_sent)
    return places


def _upload(objects: Objects, source: Database, sizes: Sizes) -> tuple[dict[Link, Place], bool]:
    links = list(sizes)
    name = name_of(b"".join(link.binary for link in links))
    places, end = {}, len(car.header(links[:1]))
    for link, size in sizes.items():
        places[link] = Place(name, end := end + len(car.block_start(link, size)), size)
        end += size
    if end >= PROBED_BYTES and objects.size(path_of(name)) == end:
        return places, False
    data = source.borrow(links, lambda blocks: b"".join(car.pieces(links[0], zip(links, blocks, strict=True))))
    objects.write(path_of(name), data)
    return places, True


def download(ranges: Ranges, places: Iterable[tuple[Link, Place]]) -> Iterator[Block]:
    for blocks in overlapped(partial(_download, ranges), _runs(places)):
        yield from blocks


def _runs(places: Iterable[tuple[Link, Place]]) -> Iterator[list[tuple[Link, Place]]]:
    """Neighbours in a pack, which come in one request. Each kind of block has its own packs, so a few grow at once."""
    growing: dict[bytes, list[tuple[Link, Place]]] = {}
    most = FIRST_RUN_BYTES
    for link, place in places:
        if run := growing.pop(place.pack, []):
            first, last = run[0][1], run[-1][1]
            if not last.offset < place.offset <= min(last.offset + last.length + GAP_BYTES, first.offset + most):
                yield run
                run, most = [], min(most + FIRST_RUN_BYTES, PACK_BYTES)
        run.append((link, place))
        growing[place.pack] = run
        if len(growing) > 3:
            yield growing.pop(next(iter(growing)))
    yield from growing.values()


def _download(ranges: Ranges, run: Sequence[tuple[Link, Place]]) -> list[Block]:
    pack, start = run[0][1][:2]
    length = max(place.offset + place.length for _, place in run) - start
    data = ranges.exactly(path_of(pack), start, length)
    return [(link, checked(link, data[at.offset - start :][: at.length], ranges.objects.where)) for link, at in run]


def checked(link: Link, data: memoryview, where: str) -> memoryview:
    if not link.matches(data):
        raise BadBlockError(link, f"{DAMAGED} in {where}")
    return data
