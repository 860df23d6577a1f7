"""One LMDB environment for each store in a process, shared by all its handles and closed around a fork."""

import os
import threading
import traceback
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import lmdb

from gradstore.blocks.folder import DATA_FILE, LOCK_FILE, identify
from gradstore.errors import CorruptError, GradStoreError, InvalidInputError, StorageError
from gradstore.runtime.forks import SharedLock, before_fork, no_fork

T = TypeVar("T")

MAP_BYTES = 1 << 36  # address space only; it doubles when it is full
CAPPED_MAP_BYTES = 1 << 26
MAX_READERS = 2048

_DAMAGE = (
    lmdb.CorruptedError,
    lmdb.InvalidError,
    lmdb.PageNotFoundError,
    lmdb.VersionMismatchError,
    lmdb.IncompatibleError,
    lmdb.BadTxnError,
    lmdb.CursorFullError,
)


class Environment:
    """Runs transactions. Get one from `attach`, and give it back with `detach`."""

    def __init__(self, folder: Path, identity: tuple[int, int]) -> None:
        self.folder = folder
        self.identity = identity
        self.handles = 0
        self._lmdb: lmdb.Environment | None = None
        self._opening = threading.Lock()
        self._in_use = SharedLock()
        self._map_bytes = CAPPED_MAP_BYTES if _address_space_is_capped() else MAP_BYTES

    @property
    def writable(self) -> bool:
        return os.access(os.path.join(self.folder, DATA_FILE), os.W_OK) and self._lockable()

    def transact(self, work: Callable[[lmdb.Transaction], T], write: bool = False, durable: bool = False) -> T:
        """Run `work` in one transaction, and again if the map had to grow. No buffer may outlive it.

        Until a `durable` write has followed it, a power cut may undo a write, though only whole.
        """
        with no_fork():
            while True:
                map_bytes = self._map_bytes
                try:
                    with self._in_use():
                        with self._open().begin(write=write, buffers=True) as txn:
                            result = work(txn)
                        if durable:
                            self._open().sync(True)
                        return result
                except (lmdb.MapFullError, lmdb.MapResizedError):
                    self._map_bytes = 2 * map_bytes
                    self.close()
                except (lmdb.Error, OSError) as error:
                    _forget_locals(error)
                    raise _translate(error, self.folder) from error
                except BaseException as error:
                    _forget_locals(error)
                    raise

    def close(self) -> None:
        """Let go of the files until the next transaction."""
        with self._in_use.seize():
            environment, self._lmdb = self._lmdb, None
            if environment is not None:
                environment.close()

    def _open(self) -> lmdb.Environment:
        if self._lmdb is None:
            with self._opening:
                if self._lmdb is None:
                    self._lmdb = self._connect()
        return self._lmdb

    def _lockable(self) -> bool:
        lock = os.path.join(self.folder, LOCK_FILE)
        return os.access(lock if os.path.exists(lock) else self.folder, os.W_OK)

    def _connect(self) -> lmdb.Environment:
        if not self.handles:
            raise closed(self.folder)
        data = os.path.join(self.folder, DATA_FILE)
        status = os.stat(data)
        if (status.st_dev, status.st_ino) != self.identity:
            raise StorageError(f"the store at {self.folder} was replaced by another; open it again")
        while self._map_bytes < status.st_size:
            self._map_bytes *= 2
        writable = self.writable
        environment = lmdb.open(
            str(self.folder),
            map_size=self._map_bytes,
            readonly=not writable,
            lock=writable or self._lockable(),
            create=False,
            mode=0o666,
            metasync=False,
            max_readers=MAX_READERS,
        )
        try:
            _refuse_cut_file(environment, data)
            environment.reader_check()
        except BaseException:
            environment.close()
            raise
        return environment


def closed(folder: Path) -> InvalidInputError:
    return InvalidInputError(f"the store at {folder} is closed")


def _forget_locals(error: BaseException | None) -> None:
    """A traceback keeps its frames' views of the map, and a debugger that showed one after `close` would crash."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__


def _refuse_cut_file(environment: lmdb.Environment, data: str) -> None:
    """LMDB opens a cut file and later dies of SIGBUS. A healthy file can be short too, by its free pages."""
    with open(data, "rb", buffering=0) as file:
        page_bytes = int.from_bytes(file.read(44)[40:], "little")  # `stat()` would read pages that may be gone
    expected = (environment.info()["last_pgno"] + 1) * page_bytes
    if os.path.getsize(data) < expected:
        from lmdb import verify

        try:
            problems = verify.verify(data)
        except verify.VerifyError as error:
            problems = [str(error)]
        if problems and os.path.getsize(data) < expected:
            raise CorruptError(f"{data} is cut short: it has {os.path.getsize(data)} of {expected} bytes")


def _address_space_is_capped() -> bool:
    if os.name != "posix":
        return True  # Windows gives the file the whole size of the map
    import resource

    return resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY


def _translate(error: Exception, folder: Path) -> GradStoreError:
    if isinstance(error, _DAMAGE):
        return CorruptError(f"{folder / DATA_FILE} is damaged, or is no LMDB file: {error}")
    cause = error.strerror if isinstance(error, OSError) else error
    if "Input/output error" in str(error):  # what LMDB makes of a short write
        cause = f"{cause}; is the disk full?"
    return StorageError(f"cannot use the store at {folder}: {cause}")


_environments: dict[tuple[int, int], Environment] = {}
_registry_lock = threading.Lock()
abandoned: deque[Environment] = deque()
"""Environments whose handle was never closed. The collector, which may take no lock, leaves them here."""


def attach(folder: Path, initial: Mapping[bytes, bytes] | None) -> Environment:
    """The environment of the store in `folder`. With `initial`, a missing store is created to hold that."""
    if abandoned:
        detach()
    with no_fork(), _registry_lock:
        try:
            identity = identify(folder, initial)
        except (lmdb.Error, OSError) as error:
            raise _translate(error, folder) from error
        environment = _environments[identity] = _environments.get(identity) or Environment(folder, identity)
        environment.folder = folder
        environment.handles += 1
        return environment


def detach(*environments: Environment) -> None:
    """Give environments back, along with any that were abandoned. The last handle closes one."""
    abandoned.extend(environments)
    with no_fork(), _registry_lock:
        while abandoned:
            environment = abandoned.popleft()
            environment.handles -= 1
            if not environment.handles:
                environment.close()
                del _environments[environment.identity]


def _close_all() -> None:
    # A child that closes an inherited environment frees its parent's reader slots.
    for environment in _environments.values():
        environment.close()


before_fork.append(_close_all)
