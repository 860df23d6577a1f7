"""Write files atomically and durably."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gradstore.errors import InvalidInputError, StorageError


@contextmanager
def replacing(target: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a temporary path to write to, which replaces `target` if the block raises no error."""
    target = os.path.expanduser(target)
    if ".mdb" in (Path(target).suffix, Path(os.path.realpath(target)).suffix):
        raise InvalidInputError(f"{target} names one of a store's own files; write to another name")
    try:
        if (path := Path(target)).exists() and not path.is_file():  # a pipe or a device is written directly
            yield path
            return
        with temp_beside(path := Path(os.path.realpath(path))) as partial:
            yield partial
            sync(partial)
            partial.replace(path)
        sync(path.parent)
    except OSError as error:
        raise StorageError(f"cannot write {target}: {error.strerror or error}") from error


@contextmanager
def temp_beside(target: Path) -> Iterator[Path]:
    """Yields a temporary path in the folder of `target`, and deletes that file after the block."""
    partial = target.with_name(f".gradstore-{os.urandom(8).hex()}.partial")
    try:
        yield partial
    finally:
        with suppress(OSError):
            partial.unlink()


def sync(path: Path, evict: bool = False) -> None:
    """Wait until a file, or a folder's listing, is on disk. With `evict`, the file then leaves the page cache."""
    if os.name == "posix" and os.access(path, os.R_OK):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
            if evict and sys.platform == "linux":
                with suppress(OSError):
                    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(descriptor)
