"""The object-storage interface of remotes, its implementation in a folder, and cached range reads on top of it."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from gradstore.errors import CorruptError, InvalidInputError, StorageError
from gradstore.runtime.cache import Cache
from gradstore.runtime.disk import sync, temp_beside

PAGE_BYTES = 1 << 20
CACHE_BYTES = 128 << 20


class Objects(Protocol):
    """Named byte strings. Writes are atomic: an object appears complete or not at all."""

    where: str

    def read(self, name: str, start: int = 0, length: int | None = None) -> memoryview | None:
        """Return None if there is no such object, and fewer than `length` bytes if the object ends first."""

    def size(self, name: str) -> int | None: ...

    def names(self, folder: str) -> list[str]:
        """The names of the objects and folders directly inside `folder`."""

    def write(self, name: str, data: bytes) -> None: ...

    def create(self, name: str, data: bytes) -> bool:
        """Write the object only if it does not exist, and return whether it was written. This must be atomic."""


class Storage(Objects, Protocol):
    """Objects that a gc can work on: those in a folder or a bucket."""

    def listing(self, folder: str) -> list[tuple[str, int, float]]:
        """The path, size and time of writing of each object directly inside `folder`, even an unfinished one."""

    def delete(self, name: str) -> None:
        """Delete the object if it exists."""


class LostObjectError(CorruptError):
    """An object that a ref names is gone. That is damage, unless the ref has changed and a gc has run since."""


class Folder:
    """Objects as files. It takes no locks, so it works on network file systems.

    obstore's LocalStore is not used because it does not sync: after a power cut, a ref could point at lost packs.
    """

    def __init__(self, path: Path) -> None:
        self._path, self.where = path, str(path)
        self._has_hard_links = False

    def read(self, name: str, start: int = 0, length: int | None = None) -> memoryview | None:
        with self._translating_errors("read"):
            try:
                with open(self._path / name, "rb") as file:
                    file.seek(start)
                    return memoryview(file.read(length))
            except FileNotFoundError:
                return None

    def size(self, name: str) -> int | None:
        with self._translating_errors("read"):
            return path.stat().st_size if (path := self._path / name).exists() else None

    def names(self, folder: str) -> list[str]:
        with self._translating_errors("list"):
            names = os.listdir(path) if (path := self._path / folder).exists() else []
        return [name for name in names if not name.startswith(".")]

    def listing(self, folder: str) -> list[tuple[str, int, float]]:
        found = []
        with self._translating_errors("list"):
            for name in os.listdir(path) if (path := self._path / folder).exists() else []:
                with suppress(FileNotFoundError):  # a temporary file may have been renamed meanwhile
                    status = (path / name).stat()
                    found.append((f"{folder}/{name}", status.st_size, status.st_mtime))
        return found

    def delete(self, name: str) -> None:
        with self._translating_errors("delete from"):
            (self._path / name).unlink(missing_ok=True)

    def write(self, name: str, data: bytes) -> None:
        with self._staged(name, data) as temp:
            temp.replace(self._path / name)

    def create(self, name: str, data: bytes) -> bool:
        with self._staged(name, data) as temp:
            return self._link(temp, self._path / name)

    def _link(self, source: Path, target: Path) -> bool:
        try:
            os.link(source, target)
        except FileExistsError:
            return False
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
                raise
            raise InvalidInputError(
                f"the file system of {self.where} makes no hard links ({error.strerror}), without which a ref "
                "cannot move safely; export a CAR file to it, or name a mounted bucket by its URL"
            ) from error
        return True

    @contextmanager
    def _staged(self, name: str, data: bytes) -> Iterator[Path]:
        """Yield a synced temporary file with `data`. After the caller has given it its name, sync the folders."""
        with self._translating_errors("write to"), temp_beside(path := self._path / name) as temp:
            new_folders = [folder for folder in path.parents if not folder.exists()]
            path.parent.mkdir(parents=True, exist_ok=True)
            if not self._has_hard_links:  # find out before uploading, although only the ref, written last, needs one
                temp.touch()
                with temp_beside(path) as probe:
                    self._has_hard_links = self._link(temp, probe)
            temp.write_bytes(data)
            sync(temp, evict=len(data) > PAGE_BYTES)  # packs would push the training data out of the page cache
            yield temp
            for each in (path, *new_folders):
                sync(each.parent)

    @contextmanager
    def _translating_errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(f"cannot {verb} {self.where}: {error.strerror or error}") from error


class RangeReader:
    """Reads byte ranges of immutable objects, with a cache of whole objects and of pages that were read ahead."""

    def __init__(self, objects: Objects) -> None:
        self.objects = objects
        self.reads_ahead = False
        """Makes `read_cached` fetch whole pages. That pays when walking a history, but not when seeking in one."""
        self._cache: Cache[memoryview] = Cache(CACHE_BYTES)

    def read(self, name: str, start: int = 0, length: int | None = None) -> memoryview:
        if (data := self.objects.read(name, start, length)) is None:
            raise LostObjectError(f"{self.objects.where} has lost its object {name}")
        return data

    def read_cached(self, name: str, start: int, length: int, read_ahead: bool = False) -> memoryview:
        """Read a range whose neighbouring bytes may be needed soon."""
        if (whole := self._cache.get(name)) is not None:
            return whole[start : start + length]
        if not (read_ahead or self.reads_ahead):
            return self.read(name, start, length)
        first, offset = divmod(start, PAGE_BYTES)
        pages = [self._page(name, first + page) for page in range((offset + length - 1) // PAGE_BYTES + 1)]
        return (pages[0] if len(pages) == 1 else memoryview(b"".join(pages)))[offset : offset + length]

    def read_whole(self, name: str, check: Callable[[memoryview], None]) -> memoryview:
        if (data := self._cache.get(name)) is None:
            check(data := self.read(name))
            self._cache.add(name, data, len(data))
        return data

    def has_whole(self, name: str) -> bool:
        return name in self._cache

    def _page(self, name: str, number: int) -> memoryview:
        if (page := self._cache.get((name, number))) is None:
            self._cache.add((name, number), page := self.read(name, number * PAGE_BYTES, PAGE_BYTES), len(page))
        return page
