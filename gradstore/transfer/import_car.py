"""`Store.import_car`: read a CAR file into a store in one pass, whatever the order of its blocks."""

import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

from gradstore.blocks.database import DAMAGED, BadBlockError, Database, check_size
from gradstore.blocks.lmdb.local import local
from gradstore.errors import CorruptError, InvalidInputError, NotFoundError, StorageError
from gradstore.history.walk import Progress, check_progress
from gradstore.ipld import car
from gradstore.ipld.link import Link
from gradstore.transfer.addresses import File, path_or_stream
from gradstore.transfer.commit_versions import commit_versions
from gradstore.transfer.manifest import ManifestDatabase, check_roots, parse_manifest
from gradstore.transfer.receive_blocks import Receiver, decode_untrusted, receiving
from gradstore.transfer.report import Totals, TransferReport
from gradstore.transfer.selection import check_new_name, select


def import_car(
    database: Database, file: File, to: str | None, force: bool, progress: Progress | None
) -> TransferReport:
    (store := local(database)).check_writable()
    progress, totals = check_progress(progress), Totals()
    check_new_name(to)
    with _open_input(path_or_stream(file, "read")) as (stream, where, size):
        reader, source = car.Reader(stream, where), _StreamedCar(store, where)
        with receiving(store, source, totals) as receiver:
            source.consume(reader, receiver, to, lambda: progress(reader.position, size))
            manifest = source.load_manifest(reader.roots)
            receiver.check_required(manifest.requires)
            check_new_name(to, len(manifest.tips))
            for link in manifest.outlines:
                receiver.versions.pop(link, None)
            names, heads = ({to: manifest.tips[0]}, []) if to else (manifest.refs, manifest.heads)
            selection = select(receiver, manifest.tips, lambda link: link not in source.versions and store.has(link))
            commit_versions(receiver, selection, names, heads, check_progress(None), revive=True, force=force)
    totals.roots += reader.roots
    return totals.report()


class _StreamedCar(ManifestDatabase):
    """A CAR stream after `consume`: manifests and version nodes are in memory, and other blocks in the store."""

    def __init__(self, store: Database, where: str) -> None:
        super().__init__(where)
        self._store = store
        self.versions: dict[Link, bytes] = {}
        self._manifests: dict[Link, bytes] = {}
        self._rejected: dict[Link, str] = {}
        """Why each skipped block is invalid. A CAR file may hold such blocks if its roots do not lead to them."""

    def consume(self, reader: car.Reader, receiver: Receiver, to: str | None, on_block: Callable[[], None]) -> None:
        check_roots(reader.roots, self.where)
        roots = set(reader.roots)
        for link, data, _, is_damaged in reader:
            if is_damaged:
                raise BadBlockError(link, DAMAGED)
            if link in roots:  # a root usually comes first, so check all that it says before reading the rest
                roots.remove(link)
                check_size(link, data)
                manifest = parse_manifest(self, {link: (node := decode_untrusted(link, data))}, read_pages=False)
                receiver.check_required(manifest.requires)
                check_new_name(to, len(manifest.tips) or 1)
                if "manifest" in node:
                    self._manifests[link] = bytes(data)
            try:
                if not link.is_native:
                    raise BadBlockError(link, "of a kind that no history holds")
                if link not in self._manifests:
                    receiver.add(link, data)
            except BadBlockError as error:
                self._rejected[link] = error.args[1]
            on_block()
        receiver.flush()
        self.versions = dict(receiver.versions)

    def read_block(self, link: Link) -> memoryview:
        if link in self._rejected:
            raise BadBlockError(link, self._rejected[link])
        return memoryview(self._manifests.get(link) or self.versions.get(link) or self._store.get(link))

    def size(self, link: Link) -> int | None:
        return len(self.versions[link]) if link in self.versions and link not in self.outlines else None


@contextmanager
def _open_input(file: str | BinaryIO) -> Iterator[tuple[BinaryIO, str, int]]:
    """Yield the stream, its name for messages and its size (0 if unknown), and translate the errors of reading it."""
    name = file if isinstance(file, str) else getattr(file, "name", None)
    where = name if isinstance(name, str) and name != "<stdin>" else "the input"
    try:
        if isinstance(file, str):
            with open(file, "rb") as stream:
                yield stream, where, os.fstat(stream.fileno()).st_size
        else:
            yield file, where, 0
    except FileNotFoundError:
        raise NotFoundError(f"there is no file {where}") from None
    except IsADirectoryError:
        raise InvalidInputError(f"{where} is a folder, not a CAR file; `pull` reads folders") from None
    except (BadBlockError, EOFError, zlib.error) as error:  # the last two come from a decompressing stream
        raise CorruptError(f"{where} is cut or damaged, and nothing was imported: {error}") from None
    except OSError as error:
        raise StorageError(f"cannot read {where}: {error.strerror or error}") from error
