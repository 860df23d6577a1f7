"""Write files whole or not at all, and get them onto the disk."""

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gradstore.errors import InvalidInputError, StorageError

WRITE_BACK_SECONDS = 0.003
_SYNC_FILE_RANGE_WRITE = 2


@contextmanager
def replacing(target: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives the path to write to, which takes the place of `target` if the block ends well."""
    if ".mdb" in (Path(target).suffix, Path(os.path.realpath(target)).suffix):
        raise InvalidInputError(f"{target} names one of a store's own files; write to another name")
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


@contextmanager
def writing_back(path: Path) -> Iterator[None]:
    """Meanwhile, send what is written to `path` on to the disk at once, so that a later sync has less to wait for."""
    done = threading.Event()

    def keep_starting() -> None:
        start = ctypes.CDLL(None).sync_file_range
        start.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]
        with suppress(OSError), open(path, "rb") as file:
            while not done.wait(WRITE_BACK_SECONDS):
                start(file.fileno(), 0, 0, _SYNC_FILE_RANGE_WRITE)

    if sys.platform == "linux":
        with suppress(RuntimeError):  # at exit, or at the process's limit
            threading.Thread(target=keep_starting, name="gradstore-write-back", daemon=True).start()
    try:
        yield
    finally:
        done.set()
