"""Leases: a long put protects the blocks that it has written, but not yet committed, from a concurrent gc.

A lease is a locked file in the store's folder that lists links. It is only an optimization: a put checks its blocks
when it commits, but without a lease a busy gc could make it start over again and again.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from gradstore.blocks.lmdb import locks
from gradstore.blocks.lmdb.locks import take_lock
from gradstore.ipld.link import LINK_BYTES, Link

_PREFIX = ".put-"


class Lease:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: BinaryIO | None = None

    def add(self, links: Iterable[Link]) -> None:
        """Call this before writing the blocks."""
        with suppress(OSError):
            while not self._file:
                self._file = open(self._folder / (_PREFIX + os.urandom(8).hex()), "xb", buffering=0)  # noqa: SIM115
                take_lock(self._file.fileno(), wait=True)  # a gc may hold the lock briefly, to test it
                if not os.path.exists(self._file.name):  # a gc saw the file before it was locked, and deleted it
                    self._file.close()
                    self._file = None
            self._file.write(b"".join(link.binary for link in links))

    def end(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close()  # first, because Windows refuses to delete an open file
                os.unlink(self._file.name)


def leased(folder: Path) -> set[Link]:
    """The blocks that running puts have leased."""
    lists = (file.read() for file, is_held in _leases(folder) if is_held)
    return {Link(data[at : at + LINK_BYTES]) for data in lists for at in range(0, len(data), LINK_BYTES)}


def remove_abandoned(folder: Path) -> None:
    if locks.POSIX:  # each file is deleted while it is locked here, so that no put can take it meanwhile
        names: Iterable[str | Path] = (file.name for file, is_held in _leases(folder) if not is_held)
    else:  # Windows has no such locks, but it refuses to delete the file of a running put
        names = folder.glob(f"{_PREFIX}*")
    for name in names:
        with suppress(OSError):
            os.unlink(name)


def _leases(folder: Path) -> Iterator[tuple[BinaryIO, bool]]:
    for name in os.listdir(folder):
        if name.startswith(_PREFIX):
            with suppress(OSError), open(folder / name, "rb") as file:  # the put may have just ended
                yield file, not take_lock(file.fileno(), wait=False)
