"""Advisory locks between processes. The kernel releases them when a process dies, even by SIGKILL."""

import os
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

if POSIX := os.name == "posix":
    import fcntl

_LINUX_FLOCK = struct.Struct("hhqqi4x")
_F_OFD_SETLK = 37  # Linux's number; a Python that was built against an old glibc lacks the name


@contextmanager
def exclusive(path: Path) -> Iterator[bool]:
    """Lock a file or folder, waiting if necessary. Yields False, unlocked, if the file system has no locks."""
    descriptor, is_locked = None, False
    try:
        if POSIX:
            with suppress(OSError):
                fcntl.flock(descriptor := os.open(path, os.O_RDONLY), fcntl.LOCK_EX)
                is_locked = True
        yield is_locked
    finally:
        try:
            if is_locked and descriptor is not None:
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # just closing would leave the lock held by a forked child
        finally:
            if descriptor is not None:
                os.close(descriptor)


def take_lock(descriptor: int, wait: bool) -> bool:
    """Lock an open file until it is closed, and return whether that worked."""
    if POSIX:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            return True
    return False


class Presence:
    """Keeps this process visible as a user of the store, even if it loses LMDB's locks. Linux only.

    LMDB marks its users with two POSIX locks on the lock file. A process loses those when it closes any descriptor of
    that file, as `shutil.copytree` does. Another process could then reset the lock file, or compact the store and lose
    this process's later writes. So the same bytes get open file description locks too, which last until `end`.
    """

    def __init__(self) -> None:
        self._descriptor: int | None = None

    def begin(self, lock_file: Path) -> None:
        """Call this after LMDB's first read transaction, which locks the byte whose offset is the process id."""
        if sys.platform == "linux":
            with suppress(OSError):
                self._descriptor = os.open(lock_file, os.O_RDONLY)
                for byte in (0, os.getpid()):
                    fcntl.lockf(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, byte)  # make LMDB's lock shared
                    _lock_description(self._descriptor, fcntl.F_RDLCK, byte, 1)

    def end(self) -> None:
        """Call this only while LMDB is closed."""
        if (descriptor := self._descriptor) is not None:
            with suppress(OSError):  # just closing would leave the locks held by a subprocess that is starting
                _lock_description(descriptor, fcntl.F_UNLCK, 0, 0)
            self._descriptor = None
            os.close(descriptor)


def _lock_description(descriptor: int, kind: int, start: int, length: int) -> None:
    fcntl.fcntl(descriptor, _F_OFD_SETLK, _LINUX_FLOCK.pack(kind, os.SEEK_SET, start, length, 0))


def other_user(lock_file: Path) -> str | None:
    """Describe another process that has the store open, if any. Each locks the first byte of LMDB's lock file.

    This process must have closed LMDB first, because closing the file here releases all of the process's locks on it.
    """
    is_linux = sys.platform == "linux"
    layout = _LINUX_FLOCK if is_linux else struct.Struct("qqihh")  # struct flock
    asked = (fcntl.F_WRLCK, os.SEEK_SET, 0, 1, 0) if is_linux else (0, 1, 0, fcntl.F_WRLCK, os.SEEK_SET)
    with open(lock_file, "rb") as file:
        found = layout.unpack(fcntl.fcntl(file, fcntl.F_GETLK, layout.pack(*asked)))
    kind, process = (found[0], found[4]) if is_linux else (found[3], found[2])
    if kind == fcntl.F_UNLCK:
        return None
    if process <= 0:
        return "another process, perhaps in another container,"
    with suppress(OSError):
        words = Path(f"/proc/{process}/cmdline").read_bytes().decode(errors="replace").replace("\0", " ").split()
        return f"process {process} ({' '.join(words):.80})"
    return f"process {process}"
