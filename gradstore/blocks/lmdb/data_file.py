"""The open LMDB files of a store.

LMDB allows a process to open a store only once, and not to carry it across a fork. So all handles on a store share one
`DataFile`, which closes LMDB before every fork and reopens it on the next transaction.
"""

import errno
import os
import shutil
import traceback
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import lmdb

from gradstore.blocks.lmdb import locks, pages
from gradstore.blocks.lmdb.folder import DATA_FILE, LOCK_FILE, identify, reserve_lock_file
from gradstore.errors import CorruptError, GradStoreError, InvalidInputError, StorageError
from gradstore.runtime.forks import SharedLock, before_fork, no_fork
from gradstore.runtime.mutex import Mutex

T = TypeVar("T")

MAP_BYTES = 1 << 36  # the initial memory map; it takes only address space, and doubles when full
CAPPED_MAP_BYTES = 1 << 26
MAX_READERS = 2048
READER_BYTES = 64
READER_CHECK_PERIOD = 32  # in write transactions
NEARLY_FULL_BYTES = 1 << 20

_DAMAGE = (
    lmdb.CorruptedError,
    lmdb.InvalidError,
    lmdb.PageNotFoundError,
    lmdb.VersionMismatchError,
    lmdb.IncompatibleError,
    lmdb.BadTxnError,
    lmdb.CursorFullError,
)


class DataFile:
    """Runs LMDB transactions. Get one from `attach`, and release it with `detach`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.handles = 0
        self.has_lock_file = True
        """False without write access to the lock file. Then writers may reuse the pages that a reader is reading."""
        self._folder_identity = _identity(folder)
        self._data_identity = (0, 0)
        self._lmdb: lmdb.Environment | None = None
        self._presence = locks.Presence()
        self._opening = Mutex()
        self._in_use = SharedLock()
        self._map_bytes = _first_map_bytes()

    @property
    def writable(self) -> bool:
        return os.access(os.path.join(self.folder, DATA_FILE), os.W_OK) and self._lockable()

    def transact(self, work: Callable[[lmdb.Transaction], T], write: bool = False, durable: bool = False) -> T:
        """Run `work` in one transaction, repeating it if the map had to grow. Buffers are invalid once it returns.

        Writes are atomic, but a power cut can undo them until a `durable` transaction has synced the file.
        """
        with no_fork():
            while True:
                map_bytes = self._map_bytes
                try:
                    with self._in_use():
                        with self._open().begin(write=write, buffers=True) as txn:
                            if write and not txn.id() % READER_CHECK_PERIOD:
                                self._open().reader_check()  # a killed reader stops pages from being reused
                            result = work(txn)
                        if durable:
                            self._sync()
                        return result
                except (lmdb.MapFullError, lmdb.MapResizedError):
                    self._map_bytes = 2 * map_bytes
                    self.close()
                except (lmdb.Error, OSError) as error:
                    _clear_frames(error)
                    if self._lmdb is None:  # a larger map may be what LMDB could not open
                        self._map_bytes = _first_map_bytes()
                    if write:  # LMDB refuses all work once it has failed to write its header
                        self.close()
                    raise _translate(error, self.folder) from error
                except BaseException as error:
                    _clear_frames(error)
                    raise

    def exclusively(self, work: Callable[["DataFile"], T]) -> T:
        """Run `work` with LMDB closed. Other threads wait, as do processes that want to open the store."""

        def closed_work() -> T:
            self.close()
            try:
                with locks.exclusive(self.folder) as is_locked:
                    if not is_locked:
                        raise StorageError(
                            f"the file system of {self.folder} has no locks, so other processes cannot be kept out"
                        )
                    self._check_folder()
                    return work(self)
            except (lmdb.Error, OSError) as error:
                raise _translate(error, self.folder) from error

        with no_fork():
            return self._in_use.alone(closed_work)

    def free_dead_readers(self) -> None:
        """Free the reader slots of killed processes, which would stop pages from being reused."""
        self.transact(lambda _: self._open().reader_check())

    def serves(self, folder: Path) -> bool:
        """Whether this object belongs to the store in `folder`. While LMDB is closed, compaction may swap the file."""
        with suppress(OSError):
            if _identity(folder) == self._folder_identity:
                with self._opening:
                    if self._lmdb is None:
                        return self.folder.samefile(folder)
                    return _identity(folder / DATA_FILE) == self._data_identity
        return False

    def close(self) -> None:
        """Close LMDB until the next transaction."""
        self._in_use.alone(self._disconnect)

    def _disconnect(self) -> None:
        env, self._lmdb = self._lmdb, None
        if env is not None:
            env.close()
        self._presence.end()

    def _open(self) -> lmdb.Environment:
        if self._lmdb is None:
            with self._opening:
                if self._lmdb is None:
                    self._lmdb = self._connect()
        return self._lmdb

    def _sync(self) -> None:
        try:
            self._open().sync(True)
        except lmdb.Error as error:
            raise StorageError(
                f"{_translate(error, self.folder)}. The change has been made, but a power cut may undo it"
            ) from error

    def _check_folder(self) -> None:
        if not self.handles:
            raise closed_error(self.folder)
        if _identity(self.folder) != self._folder_identity:
            raise StorageError(f"the store at {self.folder} was replaced by another; open it again")

    def _lockable(self) -> bool:
        lock = os.path.join(self.folder, LOCK_FILE)
        return os.access(lock if os.path.exists(lock) else self.folder, os.W_OK)

    def _connect(self) -> lmdb.Environment:
        data, writable = self.folder / DATA_FILE, self.writable
        self._presence.end()  # in case the last open failed, or the last close was interrupted
        with locks.exclusive(self.folder):  # nobody may open the files while they are being compacted
            self._check_folder()
            self._data_identity = identify(self.folder, None)
            while self._map_bytes < data.stat().st_size:
                self._map_bytes *= 2
            self.has_lock_file = writable or self._lockable()
            if self.has_lock_file:
                reserve_lock_file(self.folder, MAX_READERS * READER_BYTES)
            env = lmdb.open(
                str(self.folder),
                map_size=self._map_bytes,
                readonly=not writable,
                lock=self.has_lock_file,
                create=False,
                mode=0o666,
                metasync=False,
                max_readers=MAX_READERS,
            )
        try:
            pages.check_header(str(data))
            env.reader_check()
            if self.has_lock_file:
                env.begin().abort()  # makes LMDB take the lock that `Presence` repeats
                self._presence.begin(self.folder / LOCK_FILE)
        except BaseException:
            env.close()
            raise
        return env


def _identity(path: Path) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def closed_error(folder: Path) -> InvalidInputError:
    return InvalidInputError(f"the store at {folder} is closed")


def _clear_frames(error: BaseException | None) -> None:
    """A traceback's locals may be views of the memory map. A debugger that printed one after `close` would crash."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__


def _first_map_bytes() -> int:
    return CAPPED_MAP_BYTES if _address_space_is_capped() else MAP_BYTES


def _address_space_is_capped() -> bool:
    if os.name != "posix":
        return True  # Windows gives the file the whole size of the map
    import resource

    return resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY


def _translate(error: Exception, folder: Path) -> GradStoreError:
    """The gradstore error for an error from LMDB or the operating system."""
    if isinstance(error, _DAMAGE):
        with suppress(OSError):
            try:
                pages.check_header(str(folder / DATA_FILE))
            except CorruptError as clearer:
                return clearer
        return CorruptError(f"{folder / DATA_FILE} is damaged, or is not an LMDB file: {error}")
    cause = error.strerror if isinstance(error, OSError) else str(error)
    if os.strerror(errno.ENOSPC) in str(error) or (os.strerror(errno.EIO) in str(error) and _is_full(folder)):
        cause = "the disk is full; make room on it, or inside the store with drop or expire, and gc"
    elif os.strerror(errno.EIO) in str(error):  # LMDB also reports a short write as EIO
        cause = f"{cause}; is the disk failing, or a quota used up?"
    elif cause == f"mdb_txn_begin: {os.strerror(errno.EAGAIN)}":  # LMDB tells its readers apart by process id
        cause = "a process in another container has it open under the same process id; share one PID namespace"
    return StorageError(f"cannot use the store at {folder}: {cause}")


def _is_full(folder: Path) -> bool:
    with suppress(OSError):
        return shutil.disk_usage(folder).free < NEARLY_FULL_BYTES
    return False


_open_files: list[DataFile] = []
_registry_lock = Mutex()
abandoned: deque[DataFile] = deque()
"""The files of handles that were never closed. Their finalizers must not take a lock, so they queue them here."""


def attach(folder: Path, initial: Mapping[bytes, bytes] | None) -> DataFile:
    """The store's shared `DataFile`. If `initial` is given, a missing store is created with those keys."""
    if abandoned:
        detach()
    with no_fork(), _registry_lock:
        try:
            identify(folder, initial)
            if file := next((each for each in _open_files if each.serves(folder)), None):
                pages.check_header(str(folder / DATA_FILE))  # it may have been truncated since it was opened
            else:
                _open_files.append(file := DataFile(folder))
        except (lmdb.Error, OSError) as error:
            raise _translate(error, folder) from error
        file.folder = folder
        file.handles += 1
        return file


def detach(*files: DataFile) -> None:
    """Release `files` and any abandoned ones. A file is closed when its last handle releases it."""
    abandoned.extend(files)
    with no_fork(), _registry_lock:
        while abandoned:
            file = abandoned.popleft()
            file.handles -= 1
            if not file.handles:
                file.close()
                _open_files.remove(file)


def _close_all() -> None:
    # If a child inherited an open LMDB and closed it, that would free the parent's reader slots.
    for file in _open_files:
        file.close()


before_fork.append(_close_all)
