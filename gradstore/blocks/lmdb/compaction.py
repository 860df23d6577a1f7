"""`Store.compact`: shrink the data file by copying its used pages to a new file, and renaming that over it."""

import os
import shutil
import stat
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lmdb

from gradstore.blocks.lmdb import locks, pages
from gradstore.blocks.lmdb.data_file import DataFile
from gradstore.blocks.lmdb.folder import DATA_FILE, LOCK_FILE, TEMP_PREFIX, remove_temp_folders
from gradstore.blocks.lmdb.local import LocalDatabase
from gradstore.errors import ConflictError, StorageError
from gradstore.runtime.disk import sync
from gradstore.runtime.reprs import short_repr


@dataclass(frozen=True, slots=True)
class CompactReport:
    """The result of `Store.compact`: the size of the data file before and after."""

    before_bytes: int
    after_bytes: int

    __repr__ = short_repr

    @property
    def freed_bytes(self) -> int:
        return self.before_bytes - self.after_bytes


def compact(database: LocalDatabase, dry_run: bool) -> CompactReport:
    database.check_writable(dry_run)
    if dry_run:
        return database.transact(lambda txn: _sizes(database.folder / DATA_FILE, txn.stat()))
    return database.file.exclusively(_replace)


def _sizes(data: Path, tree: Mapping[str, Any]) -> CompactReport:
    return CompactReport(size := data.stat().st_size, min(size, pages.used_bytes(tree)))


def _replace(file: DataFile) -> CompactReport:
    folder = file.folder
    data = (folder / DATA_FILE).resolve()
    _refuse_others(folder)
    remove_temp_folders(folder)
    pages.check_pages(str(data))  # LMDB trusts its pages, so copying a damaged file could crash or lose data
    with lmdb.open(str(folder), readonly=True, lock=False, create=False) as source:
        report = _sizes(data, source.stat())
        if not report.freed_bytes:
            return report
        if (free := shutil.disk_usage(data).free) < report.after_bytes:
            raise StorageError(
                f"the disk is too full to compact {folder}: the copy takes {report.after_bytes} bytes, and {free} are "
                "free. Even without compacting, new versions reuse the space that gc has freed"
            )
        with tempfile.TemporaryDirectory(prefix=TEMP_PREFIX, dir=data.parent) as temp:
            source.copy(temp, compact=True)
            copy = Path(temp, DATA_FILE)
            pages.check_pages(str(copy))
            _copy_permissions(data, copy)
            sync(copy)
            _refuse_others(folder)  # again, since programs other than gradstore ignore the folder's lock
            os.replace(copy, data)
            sync(data.parent)
    return report


def _refuse_others(folder: Path) -> None:
    if other := locks.other_user(folder / LOCK_FILE):
        raise ConflictError(f"cannot compact {folder}: {other} has the store open; try again when it has closed it")


def _copy_permissions(source: Path, target: Path) -> None:
    status = source.stat()
    for owner in (-1, status.st_uid):  # any member of the group may set the group, but only root the owner
        with suppress(PermissionError):
            os.chown(target, owner, status.st_gid)
    target.chmod(stat.S_IMODE(status.st_mode))
