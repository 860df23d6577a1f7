"""The folder of a store: find or atomically create its data file, and detect folders that are unfit for one."""

import inspect
import os
import shutil
import tempfile
import traceback
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path

import lmdb

from gradstore.blocks.lmdb import locks
from gradstore.errors import CorruptError, InvalidInputError, NotFoundError
from gradstore.runtime.disk import sync

DATA_FILE = "data.mdb"
LOCK_FILE = "lock.mdb"
TEMP_PREFIX = ".new-"
MOUNTS = Path("/proc/self/mountinfo")

_NETWORK_TYPES = {
    "NFS": "nfs nfs4",
    "Lustre": "lustre",
    "GPFS": "gpfs",
    "BeeGFS": "beegfs",
    "CephFS": "ceph fuse.ceph fuse.ceph-fuse",
    "WekaFS": "wekafs",
    "PanFS": "panfs",
    "GlusterFS": "fuse.glusterfs",
    "SMB": "cifs smb3",
    "AFS": "afs",
    "9P": "9p",
    "SSHFS": "fuse.sshfs",
    "a mounted bucket": "fuse.s3fs fuse.gcsfuse fuse.rclone fuse.juicefs fuse.blobfuse2",
}


def identify(folder: Path, initial: Mapping[bytes, bytes] | None) -> tuple[int, int]:
    """The device and inode of the data file. If `initial` is given, a missing file is created with those keys."""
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
    if not status.st_size:  # LMDB would treat an empty file as a new store
        raise CorruptError(f"{data} is empty; restore it from a copy, or remove the folder to start afresh")
    return status.st_dev, status.st_ino


def contents(folder: Path) -> list[str]:
    """The names in a folder, without hidden files and lost+found."""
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
    # Build the file in a temporary folder and then link it, so that other processes never see half a store.
    with tempfile.TemporaryDirectory(prefix=TEMP_PREFIX, dir=folder) as temp:
        with (
            lmdb.open(temp, lib_version=0, lock=False, mode=0o666) as env,
            env.begin(write=True) as txn,
        ):
            for key, value in initial.items():
                txn.put(key, value)
        try:
            os.link(Path(temp, DATA_FILE), folder / DATA_FILE)
        except OSError:  # another process was first, or this file system has no links
            if not (folder / DATA_FILE).exists():
                os.rename(Path(temp, DATA_FILE), folder / DATA_FILE)
    sync(folder)
    sync(folder.parent)


def remove_temp_folders(folder: Path) -> None:
    """Clean up after processes that were killed while creating or compacting the store. Hold the folder's lock."""
    for parent in {folder, (folder / DATA_FILE).resolve().parent}:
        for temp in parent.glob(f"{TEMP_PREFIX}*"):
            if temp.is_dir() and set(os.listdir(temp)) <= {DATA_FILE}:
                shutil.rmtree(temp, ignore_errors=True)


def reserve_lock_file(folder: Path, size: int) -> None:
    """Allocate the lock file. LMDB would create it sparse, and die of SIGBUS when touching it on a full disk."""
    lock = folder / LOCK_FILE
    if hasattr(os, "posix_fallocate") and not (lock.exists() and lock.stat().st_size):
        with open(lock, "ab") as file:
            os.posix_fallocate(file.fileno(), 0, size)


def warn_if_networked(folder: Path) -> None:
    """LMDB relies on shared memory maps, which network file systems do not keep coherent between machines."""
    if kind := _network_kind(folder.stat().st_dev):
        warnings.warn(
            f"the store at {folder} is on {kind}, a network file system, where using it from two machines can "
            "destroy it; keep it on a local disk, and push to a folder on the network",
            stacklevel=_callers_level(),
        )


def _callers_level() -> int:
    """The `stacklevel` of the first frame outside gradstore, which depends on the call that opened the store."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return sum(1 for _ in takewhile(lambda module: module.partition(".")[0] == "gradstore", modules))


@cache
def _network_kind(device: int) -> str | None:
    with suppress(OSError):
        for line in MOUNTS.read_text(errors="replace").splitlines():
            mount, _, source = line.partition(" - ")
            if mount.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                kinds = (kind for kind, types in _NETWORK_TYPES.items() if source.split()[0] in types.split())
                return next(kinds, None)
    return None
