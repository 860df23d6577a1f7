"""Write files whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gradstore.errors import StorageError


@contextmanager
def replacing(target: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives the path to write to, which takes the place of `target` if the block ends well."""
    try:
        if (path := Path(target)).exists() and not path.is_file():  # a pipe or a device must stay what it is
            yield path
            return
        with aside(path := Path(os.path.realpath(path))) as partial:
            yield partial
            sync(partial)
            partial.replace(path)
        sync(path.parent)
    except OSError as error:
        raise StorageError(f"cannot write {target}: {error.strerror or error}") from error


@contextmanager
def aside(target: Path) -> Iterator[Path]:
    """A name beside `target` for an unfinished file, which is gone after the block."""
    partial = target.with_name(f".gradstore-{os.urandom(8).hex()}.partial")
    try:
        yield partial
    finally:
        with suppress(OSError):
            partial.unlink()


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on disk."""
    if os.name == "posix" and os.access(path, os.R_OK):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
