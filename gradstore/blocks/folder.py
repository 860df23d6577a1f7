"""The folder of a store: find its data file, create it atomically, and refuse what is no store."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import lmdb

from gradstore.errors import CorruptError, InvalidInputError, NotFoundError

DATA_FILE = "data.mdb"
LOCK_FILE = "lock.mdb"


def identify(folder: Path, initial: Mapping[bytes, bytes] | None) -> tuple[int, int]:
    """The device and inode of the store's data file, which is created with `initial` if that is given."""
    data = os.path.join(folder, DATA_FILE)
    try:
        status = os.stat(data)
    except (FileNotFoundError, NotADirectoryError):
        if folder.is_file():
            raise InvalidInputError(f"{folder} is a file; a store is a folder") from None
        if initial is None:
            raise NotFoundError(f"there is no store at {folder}") from None
        _create(folder, initial)
        status = os.stat(data)
    if not status.st_size:  # LMDB would take it for a new store
        raise CorruptError(f"{data} is empty; restore it from a copy, or remove the folder to start afresh")
    return status.st_dev, status.st_ino


def _create(folder: Path, initial: Mapping[bytes, bytes]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    others = sorted(name for name in os.listdir(folder) if not name.startswith(".") and name != "lost+found")
    if (folder / DATA_FILE).exists():
        return
    if others == [LOCK_FILE]:
        raise CorruptError(f"the store at {folder} has lost its {DATA_FILE}; remove the folder to start afresh")
    if others:
        raise InvalidInputError(f"{folder} is not a store and is not empty (it holds {others[0]}); name a new folder")
    # Built aside and then linked, so that other processes see a whole store or none.
    with tempfile.TemporaryDirectory(prefix=".new-", dir=folder) as aside:
        with (
            lmdb.open(aside, lib_version=0, lock=False, mode=0o666) as environment,
            environment.begin(write=True) as txn,
        ):
            for key, value in initial.items():
                txn.put(key, value)
        try:
            os.link(Path(aside, DATA_FILE), folder / DATA_FILE)
        except OSError:  # another process was first, or this file system has no links
            if not (folder / DATA_FILE).exists():
                os.rename(Path(aside, DATA_FILE), folder / DATA_FILE)
    _sync(folder)
    _sync(folder.parent)


def _sync(folder: Path) -> None:
    if os.name == "posix" and os.access(folder, os.R_OK):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
