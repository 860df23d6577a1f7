"""Leases: how a long put tells gc of the blocks that it has written, and to which nothing leads yet.

A lease is a locked file in the store's folder that lists links. It only saves work: a put without one is still right,
since it checks its blocks when it commits, but beside a busy gc it might have to start over and over.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from gradstore.blocks.lmdb.locks import take_lock
from gradstore.ipld.link import LINK_BYTES, Link

_PREFIX = ".put-"


class Lease:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: BinaryIO | None = None

    def add(self, links: Iterable[Link]) -> None:
        """Call it before the blocks are written."""
        with suppress(OSError):
            while not self._file:
                self._file = open(self._folder / (_PREFIX + os.urandom(8).hex()), "xb", buffering=0)  # noqa: SIM115
                take_lock(self._file.fileno(), wait=True)  # a gc may hold it for a moment, to see whether it is held
                if not os.path.exists(self._file.name):  # a gc found it not yet locked, and took it for abandoned
                    self._file.close()
                    self._file = None
            self._file.write(b"".join(link.binary for link in links))

    def end(self) -> None:
        if self._file:
            with suppress(OSError), self._file:
                os.unlink(self._file.name)


def leased(folder: Path) -> set[Link]:
    """The blocks of the puts that are under way."""
    lists = (file.read() for file, is_held in _leases(folder) if is_held)
    return {Link(data[at : at + LINK_BYTES]) for data in lists for at in range(0, len(data), LINK_BYTES)}


def remove_abandoned(folder: Path) -> None:
    for file, is_held in _leases(folder):
        if not is_held:
            with suppress(OSError):
                os.unlink(file.name)


def _leases(folder: Path) -> Iterator[tuple[BinaryIO, bool]]:
    for name in os.listdir(folder):
        if name.startswith(_PREFIX):
            with suppress(OSError), open(folder / name, "rb") as file:  # its put may just have ended
                yield file, not take_lock(file.fileno(), wait=False)
