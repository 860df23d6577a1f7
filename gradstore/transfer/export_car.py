"""`Store.export_car`: stream histories into a CAR file, one block at a time."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import BinaryIO

from gradstore.blocks.database import Database
from gradstore.errors import InvalidInputError, StorageError
from gradstore.history.arguments import checked_count
from gradstore.history.node import Node
from gradstore.history.revisions import Revisions, resolve
from gradstore.history.walk import BlockSet, Progress, check_progress
from gradstore.ipld import car
from gradstore.ipld.link import Link
from gradstore.runtime.disk import replacing
from gradstore.transfer.addresses import File, path_or_stream
from gradstore.transfer.manifest import Manifest
from gradstore.transfer.report import Totals, TransferReport
from gradstore.transfer.selection import Outgoing, collect, expand, gc_as_conflict, outlines, resolve_named, select


def export_car(
    source: Database, revisions: Revisions, file: File, since: Revisions, depth: int | None, progress: Progress | None
) -> TransferReport:
    progress, depth = check_progress(progress), checked_count("depth", depth, 1)
    target = path_or_stream(file, "write")
    with gc_as_conflict(source, source.sweeps()):
        roots = _roots(source, revisions)
        roots.to_blocks()  # refuse an oversized manifest before walking any history
        starts = [] if since is None else [resolve(source, each).link for each in expand(source, since)]
        totals = Totals(roots.refs, list(roots.heads))
        with _open_output(target) as stream:
            manifest, outgoing = _contents(source, roots, starts, depth)
            in_memory, links = [*manifest.items(), *outgoing.outlines.items()], [*outgoing.blocks, *outgoing.versions]
            totals.versions, totals.roots = len(outgoing.versions), [next(iter(manifest))]
            _write_all(stream, car.header(totals.roots))
            for link, data in chain(in_memory, source.fetch(links)):
                _write_all(stream, car.block_start(link, len(data)))
                _write_all(stream, data)
                totals.add_blocks([len(data)])
                progress(totals.blocks, len(in_memory) + len(links))
    return totals.report()


def _roots(source: Database, revisions: Revisions) -> Manifest:
    """If two revisions start with the same ref, the first keeps the name and the second becomes an unnamed head."""
    names, heads = dict[str, Link](), dict[Link, None]()
    for revision in expand(source, revisions, with_heads=True):
        name, tip = resolve_named(source, revision)
        if not name or names.setdefault(name, tip.link) != tip.link:
            heads[tip.link] = None
    return Manifest(names, list(heads))


def _contents(
    source: Database, roots: Manifest, since: list[Link], depth: int | None
) -> tuple[dict[Link, bytes], Outgoing]:
    """The blocks of the file's manifest, and the rest of its content. The histories of `since` are left out."""
    old, known = set(select(source, since).versions), BlockSet()
    collect(source, list(old), {}, known)
    selection = select(source, roots.tips, old.__contains__, depth)
    parents = (parent for link in selection.versions for parent in Node(source, link).parents)
    requires = sorted(old.intersection(chain(since, roots.tips, parents))) if old else []
    left_out = outlines(source, selection.frontier.difference(roots.tips), set(selection.versions).__contains__)
    outgoing = collect(source, selection.versions, left_out, known)
    return Manifest(roots.refs, roots.heads, sorted(outgoing.expired), sorted(left_out), requires).to_blocks(), outgoing


@contextmanager
def _open_output(target: str | BinaryIO) -> Iterator[BinaryIO]:
    if isinstance(target, str):
        with replacing(target) as path, open(path, "wb") as stream:
            yield stream
        return
    try:
        yield target
        getattr(target, "flush", lambda: None)()
    except OSError as error:
        raise StorageError(f"cannot write the CAR file: {error.strerror or error}") from error


def _write_all(stream: BinaryIO, data: bytes | memoryview) -> None:
    """An unbuffered stream may write only part of the data."""
    while (count := stream.write(data)) is not None and count < len(data):
        data = memoryview(data)[count:]
    if count is None and isinstance(stream, io.RawIOBase):  # from other streams, None means that all was written
        raise InvalidInputError("the stream is non-blocking and full; a CAR file needs a blocking stream")
