"""Advisory locks between processes. The kernel releases them when a process dies, even by SIGKILL."""

import os
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

if POSIX := os.name == "posix":
    import fcntl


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


def other_user(lock_file: Path) -> str | None:
    """Describe another process that has the store open, if any. Each locks the first byte of LMDB's lock file.

    This process must have closed LMDB first, because closing the file here releases all of the process's locks on it.
    """
    is_linux = sys.platform == "linux"
    layout = struct.Struct("hhqqi4x" if is_linux else "qqihh")  # struct flock
    asked = (fcntl.F_WRLCK, os.SEEK_SET, 0, 1, 0) if is_linux else (0, 1, 0, fcntl.F_WRLCK, os.SEEK_SET)
    with open(lock_file, "rb") as file:
        found = layout.unpack(fcntl.fcntl(file, fcntl.F_GETLK, layout.pack(*asked)))
    kind, process = (found[0], found[4]) if is_linux else (found[3], found[2])
    if kind == fcntl.F_UNLCK:
        return None
    if process <= 0:
        return "a process in another container or on another machine"
    with suppress(OSError):
        words = Path(f"/proc/{process}/cmdline").read_bytes().decode(errors="replace").replace("\0", " ").split()
        return f"process {process} ({' '.join(words):.80})"
    return f"process {process}"
