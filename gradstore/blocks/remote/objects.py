"""Named objects, and those of a folder. Nothing here needs a lock, so a network file system will do."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from gradstore.errors import InvalidInputError, StorageError
from gradstore.runtime.disk import aside, sync


class Objects(Protocol):
    """Each object appears whole or not at all."""

    where: str

    def read(self, name: str, start: int = 0, length: int | None = None) -> memoryview | None:
        """None if there is no such object, and fewer bytes if it ends sooner."""

    def size(self, name: str) -> int | None: ...

    def names(self, folder: str) -> list[str]:
        """Of the objects and the folders that lie right in it."""

    def write(self, name: str, data: bytes) -> None: ...

    def create(self, name: str, data: bytes) -> bool:
        """Write it unless it exists, and tell whether that was done. Of several at once, one succeeds."""


class Folder:
    """obstore's LocalStore does not wait for the disk, so a ref could outlive a power cut that its packs did not."""

    def __init__(self, path: Path) -> None:
        self._path, self.where = path, str(path)

    def read(self, name: str, start: int = 0, length: int | None = None) -> memoryview | None:
        with self._using("read"):
            try:
                with open(self._path / name, "rb") as file:
                    file.seek(start)
                    return memoryview(file.read(length))
            except FileNotFoundError:
                return None

    def size(self, name: str) -> int | None:
        with self._using("read"):
            return path.stat().st_size if (path := self._path / name).exists() else None

    def names(self, folder: str) -> list[str]:
        with self._using("list"):
            names = os.listdir(path) if (path := self._path / folder).exists() else []
        return [name for name in names if not name.startswith(".")]

    def write(self, name: str, data: bytes) -> None:
        with self._written_aside(name, data) as partial:
            partial.replace(self._path / name)

    def create(self, name: str, data: bytes) -> bool:
        with self._written_aside(name, data) as partial:
            try:
                os.link(partial, self._path / name)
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
    def _written_aside(self, name: str, data: bytes) -> Iterator[Path]:
        with self._using("write to"), aside(path := self._path / name) as partial:
            new_folders = [folder for folder in path.parents if not folder.exists()]
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(data)
            sync(partial)
            yield partial
            for each in (path, *new_folders):
                sync(each.parent)

    @contextmanager
    def _using(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(f"cannot {verb} {self.where}: {error.strerror or error}") from error
