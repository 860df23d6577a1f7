"""Write histories as a CAR file, a block at a time."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import BinaryIO

from gradstore.blocks.database import Database
from gradstore.errors import InvalidInputError, StorageError
from gradstore.history.holdings import Holdings
from gradstore.history.node import Node
from gradstore.history.revisions import Revisions, resolve
from gradstore.history.walk import Progress
from gradstore.ipld import car
from gradstore.ipld.link import Block, Link
from gradstore.runtime.disk import replacing
from gradstore.transfer.addresses import File, check_file
from gradstore.transfer.manifest import Manifest
from gradstore.transfer.report import Tally
from gradstore.transfer.selection import (
    beside_gc,
    cargo_of,
    check_depth,
    everything,
    expanded,
    named,
    outlines,
    select,
)


def write_car(
    source: Database,
    revisions: Revisions,
    file: File,
    since: Revisions,
    depth: int | None,
    tally: Tally,
    progress: Progress,
) -> None:
    check_depth(depth)
    check_file(file, "write")
    with beside_gc(source):
        names, heads = _tips(source, revisions)
        starts = [] if since is None else [resolve(source, each).link for each in expanded(source, since)]
        old, known = _known(source, starts)
        tips = [*names.values(), *heads]
        selection = select(source, tips, old.__contains__, depth)
        parents = (each for link in selection.versions for each in Node(source, link).parents)
        requires = sorted(old.intersection(chain(starts, tips, parents))) if old else []
        left_out = outlines(source, selection.beyond.difference(tips), set(selection.versions).__contains__)
        cargo = cargo_of(source, selection.versions, left_out, known)
        own = Manifest(names, heads, sorted(cargo.expired), sorted(left_out), requires).blocks()
        root, links = next(iter(own)), [*cargo.held, *cargo.versions]

        def counted() -> Iterator[Block]:
            for done, block in enumerate(chain(own.items(), left_out.items(), source.fetch(links)), 1):
                tally.count([len(block[1])])
                yield block
                progress(done, len(own) + len(left_out) + len(links))

        with _writing(file) as stream:
            for piece in car.pieces(root, counted()):
                _write_all(stream, piece)
    tally.name(names, heads)
    tally.versions, tally.roots = len(cargo.versions), [root]


def _tips(source: Database, revisions: Revisions) -> tuple[dict[str, Link], list[Link]]:
    """Of two revisions that begin with the same ref, the second travels without a name."""
    names, heads = dict[str, Link](), dict[Link, None]()
    for revision in everything(source) if revisions is None else expanded(source, revisions):
        name, tip = named(source, revision)
        if not name or names.setdefault(name, tip.link) != tip.link:
            heads[tip.link] = None
    return names, list(heads)


def _known(source: Database, starts: list[Link]) -> tuple[set[Link], Holdings]:
    """The versions and the blocks that a receiver with `starts` has."""
    versions, known = select(source, starts).versions, Holdings()
    for link in versions:
        known.add(node := Node(source, link), with_payload=not node.is_expired())
    return set(versions), known


@contextmanager
def _writing(file: File) -> Iterator[BinaryIO]:
    if isinstance(file, str | os.PathLike):
        with replacing(os.path.expanduser(file)) as path, open(path, "wb") as stream:
            yield stream
        return
    try:
        yield file
        getattr(file, "flush", lambda: None)()
    except OSError as error:
        raise StorageError(f"cannot write the CAR file: {error.strerror or error}") from error


def _write_all(stream: BinaryIO, data: bytes | memoryview) -> None:
    """A stream without a buffer may take less than it is given."""
    while (count := stream.write(data)) is not None and count < len(data):
        data = memoryview(data)[count:]
    if count is None and isinstance(stream, io.RawIOBase):  # to any other, None means all
        raise InvalidInputError("the stream is non-blocking and full; a CAR file needs one that waits")
