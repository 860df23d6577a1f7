"""Read a CAR file into a store in one pass, whatever the order of its blocks."""

import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

from gradstore.blocks.database import DAMAGED, BadBlockError
from gradstore.blocks.lmdb.local import LocalDatabase
from gradstore.errors import CorruptError, InvalidInputError, NotFoundError, StorageError
from gradstore.history.walk import Progress
from gradstore.ipld import car
from gradstore.ipld.link import Link
from gradstore.transfer.addresses import File, check_file
from gradstore.transfer.commit_versions import land, plan
from gradstore.transfer.foreign import Manifested
from gradstore.transfer.manifest import check_root, check_roots
from gradstore.transfer.receive_blocks import Arrival, arriving, checked_node
from gradstore.transfer.report import Tally
from gradstore.transfer.selection import check_renaming, select


def read_car(store: LocalDatabase, file: File, to: str | None, force: bool, tally: Tally, progress: Progress) -> None:
    check_file(file, "read")
    check_renaming(to, 1)
    with _reading(file) as (stream, where, size), arriving(store, tally) as arrival:
        reader = car.Reader(stream, where)
        arrival.source = source = _Streamed(arrival, where)
        try:
            _take_blocks(reader, arrival, source, lambda: progress(reader.position, size))
            manifest = source.learn(reader.roots)
            arrival.check_required()
            for link in manifest.outlines:
                arrival.versions.pop(link, None)
            names, heads, tips = manifest.refs, manifest.heads, [*manifest.refs.values(), *manifest.heads]
            if to:
                check_renaming(to, len(tips))
                names, heads = {to: tips[0]}, []
            with arrival.trusting_nothing():
                selection = select(arrival, tips, lambda link: link not in source.versions and store.has(link))
                land(arrival, plan(arrival, selection, names, heads, revive=True, force=force), lambda *_: None)
        except BadBlockError as error:
            raise CorruptError(f"{where} is cut or damaged, and nothing was imported: {error}") from None
    tally.roots += reader.roots


def _take_blocks(reader: car.Reader, arrival: Arrival, source: "_Streamed", tell: Callable[[], None]) -> None:
    check_roots(reader.roots, source.where)
    roots = set(reader.roots)
    for link, data, _, is_damaged in reader:
        if is_damaged:
            raise BadBlockError(link, DAMAGED)
        if link in roots:
            roots.remove(link)
            check_root(link, node := checked_node(link, bytes(data)), source.where)
            if "manifest" in node:
                source.manifests[link] = bytes(data)
        try:
            if not link.is_native:
                raise BadBlockError(link, "of a kind that no history holds")
            if link not in source.manifests:
                arrival.take(link, data)
        except BadBlockError as error:
            source.unfit[link] = error.args[1]
        tell()
    arrival.flush()
    source.versions = dict(arrival.versions)


class _Streamed(Manifested):
    """A file that has been read to its end, so that its blocks are in the store or are waiting."""

    def __init__(self, arrival: Arrival, where: str) -> None:
        super().__init__(where)
        self._store = arrival.store
        self.manifests: dict[Link, bytes] = {}
        self.versions: dict[Link, bytes] = {}
        self.unfit: dict[Link, str] = {}
        """What is wrong with the blocks that were passed over. A CAR may hold any that its roots do not lead to."""

    def read_block(self, link: Link) -> memoryview:
        if link in self.unfit:
            raise BadBlockError(link, self.unfit[link])
        return memoryview(self.manifests.get(link) or self.versions.get(link) or self._store.get(link))

    def size(self, link: Link) -> int | None:
        return len(self.versions[link]) if link in self.versions and link not in self.outlines else None

    def tip(self, name: str) -> None:
        return None

    def names(self) -> list[str]:
        return []


@contextmanager
def _reading(file: File) -> Iterator[tuple[BinaryIO, str, int]]:
    """The stream, how to speak of it, and its size or else 0."""
    name = os.fspath(file) if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    where = name if isinstance(name, str) and name != "<stdin>" else "the input"
    try:
        if not isinstance(file, str | os.PathLike):
            yield file, where, 0
            return
        with open(os.path.expanduser(file), "rb") as stream:
            yield stream, where, os.fstat(stream.fileno()).st_size
    except FileNotFoundError:
        raise NotFoundError(f"there is no file {where}") from None
    except IsADirectoryError:
        raise InvalidInputError(f"{where} is a folder, not a CAR file; `pull` reads folders") from None
    except (EOFError, zlib.error) as error:  # from a stream that decompresses
        raise CorruptError(f"{where} is cut or damaged, and nothing was imported: {error}") from None
    except OSError as error:
        raise StorageError(f"cannot read {where}: {error.strerror or error}") from error
