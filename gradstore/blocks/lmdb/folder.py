"""The folder of a store: find its data file, create it atomically, and refuse what is no store."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import lmdb

from gradstore.blocks.lmdb import locks
from gradstore.errors import CorruptError, InvalidInputError, NotFoundError
from gradstore.runtime.disk import sync

DATA_FILE = "data.mdb"
LOCK_FILE = "lock.mdb"
ASIDE_PREFIX = ".new-"


def identify(folder: Path, initial: Mapping[bytes, bytes] | None) -> tuple[int, int]:
    """The device and inode of the store's data file, which is created with `initial` if that is given."""
    data = os.path.join(folder, DATA_FILE)
    try:
        status = os.stat(data)
    except (FileNotFoundError, NotADirectoryError):
        if folder.is_file():
            raise InvalidInputError(f"{folder} is a file; a store is a folder") from None
        if initial is None:
            _refuse_lost_data(folder)
            why = f": the folder holds no {DATA_FILE}" if folder.is_dir() else ""
            raise NotFoundError(f"there is no store at {folder}{why}") from None
        folder.mkdir(parents=True, exist_ok=True)
        with locks.exclusive(folder):
            _create(folder, initial)
        status = os.stat(data)
    if not status.st_size:  # LMDB would take it for a new store
        raise CorruptError(f"{data} is empty; restore it from a copy, or remove the folder to start afresh")
    return status.st_dev, status.st_ino


def contents(folder: Path) -> list[str]:
    """The names in it, apart from those that an empty folder may have."""
    names = os.listdir(folder) if folder.exists() else []
    return sorted(name for name in names if not name.startswith(".") and name != "lost+found")


def _refuse_lost_data(folder: Path) -> None:
    if (folder / LOCK_FILE).exists() and not (folder / DATA_FILE).exists():
        raise CorruptError(f"the store at {folder} has lost its {DATA_FILE}; remove the folder to start afresh")


def _create(folder: Path, initial: Mapping[bytes, bytes]) -> None:
    others = contents(folder)
    if (folder / DATA_FILE).exists():
        return
    _refuse_lost_data(folder)
    if others:
        raise InvalidInputError(f"{folder} is not a store and is not empty (it holds {others[0]}); name a new folder")
    # Built aside and then linked, so that other processes see a whole store or none.
    with tempfile.TemporaryDirectory(prefix=ASIDE_PREFIX, dir=folder) as aside:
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
    sync(folder)
    sync(folder.parent)


def remove_asides(folder: Path) -> None:
    """Of processes that were killed while they created or compacted the store. The caller has the folder's lock."""
    for parent in {folder, (folder / DATA_FILE).resolve().parent}:
        for aside in parent.glob(f"{ASIDE_PREFIX}*"):
            if aside.is_dir() and set(os.listdir(aside)) <= {DATA_FILE}:
                shutil.rmtree(aside, ignore_errors=True)


def reserve_lock_file(folder: Path, size: int) -> None:
    """LMDB would make it sparse, and on a full disk die of SIGBUS when it first touched the map."""
    lock = folder / LOCK_FILE
    if hasattr(os, "posix_fallocate") and not (lock.exists() and lock.stat().st_size):
        with open(lock, "ab") as file:
            os.posix_fallocate(file.fileno(), 0, size)
