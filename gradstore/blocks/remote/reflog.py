"""A remote's refs. Each is a log, and moving one means creating its next entry, which only one pusher can do.

So compare-and-swap needs nothing but create-if-absent, which buckets, shared folders and Kubo's files all have.
`log/NAME/N` is entry N, and `refs/NAME` is a copy of a recent one, from which readers go forward.
"""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from blake3 import blake3

from gradstore.blocks.database import FORMAT, check_format
from gradstore.blocks.records import CHECK_BYTES, seal
from gradstore.blocks.remote.objects import Objects
from gradstore.errors import CorruptError, StorageError, natural, parsing, typed
from gradstore.ipld import dagcbor

_MAX_FILE_NAME = 200
_SHORTENED = "=="


class Entry(NamedTuple):
    name: str
    number: int
    value: Any

    def to_bytes(self) -> bytes:
        return seal(b"entry", dagcbor.encode({"format": FORMAT, **self._asdict()}))


class RefLog:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._copies: dict[str, Entry | None] = {}
        self._newest: dict[str, Entry | None] = {}

    def names(self) -> list[str]:
        """A ref may lack its copy, if a pusher was killed or is just at work."""
        copies, logs = set(self._objects.names("refs")), set(self._objects.names("log"))
        first_entries = (self._load(f"log/{file}/0", None) for file in logs - copies)
        names = [*map(self._name_in, copies), *(entry.name for entry in first_entries if entry)]
        return sorted({name for name in names if name})

    def read(self, name: str) -> Entry | None:
        if not self._newest.get(name):
            self._newest[name] = self._copies[name] = self._load(f"refs/{_file_name(name)}", name)
        newest = self._newest[name]
        while following := self._load(_log_name(name, number := newest.number + 1 if newest else 0), name):
            if following.number != number:
                raise CorruptError(f"entry {number} of the ref {name!r} in {self._objects.where} is another one")
            self._newest[name] = newest = following
        return newest

    def swap(self, name: str, was: Entry | None, value: Any) -> bool:
        """Whether the ref was still at `was`, and now has `value`."""
        entry = Entry(name, was.number + 1 if was else 0, value)
        path, data = _log_name(name, entry.number), entry.to_bytes()
        try:
            # A request that was sent twice may have run into itself.
            if not self._objects.create(path, data) and bytes(self._objects.read(path) or b"") != data:
                return False
        except StorageError as error:
            found = None
            with suppress(StorageError):
                found = self._objects.read(path)
            if found is None:
                raise StorageError(f"{error}; the ref may or may not have moved, so push again") from None
            if bytes(found) != data:
                return False
        self._newest[name] = entry
        self.publish(name)
        return True

    def publish(self, name: str) -> None:
        """Bring the copy up to date. A pusher may have been killed before it got to that."""
        if (newest := self._newest[name]) and newest != self._copies.get(name):
            self._objects.write(f"refs/{_file_name(name)}", newest.to_bytes())
            self._copies[name] = newest

    def _name_in(self, file: str) -> str | None:
        if _SHORTENED in file:
            entry = self._load(f"refs/{file}", None) or self._load(f"log/{file}/0", None)
            return entry.name if entry else None
        name = re.sub(rb"=([0-9a-f]{2})", lambda found: bytes([int(found[1], 16)]), file.encode(errors="replace"))
        return text if _file_name(text := name.decode(errors="replace")) == file else None

    def _load(self, path: str, name: str | None) -> Entry | None:
        if (found := self._objects.read(path)) is None:
            return None
        data, what = bytes(found[:-CHECK_BYTES]), f"{path} in {self._objects.where}"
        if seal(b"entry", data) != found:
            way_out = "; delete it, and it is rebuilt from the log" if path.startswith("refs/") else ""
            raise CorruptError(f"{what} fails its checksum{way_out}")
        with parsing(what):
            fields = dagcbor.decode(data)
            check_format(natural(fields["format"]), what)
            if name not in (None, typed(fields["name"], str)):
                raise ValueError("it belongs to another ref")
            return Entry(fields["name"], natural(fields["number"]), fields["value"])


def _log_name(name: str, number: int) -> str:
    return f"log/{_file_name(name)}/{number}"


def _file_name(name: str) -> str:
    """Safe in any bucket or file system, even one that ignores case. `run` and `run/rank0` must both fit."""
    file = re.sub(rb"[^a-z0-9_.-]", lambda found: b"=%02x" % found[0][0], name.encode()).decode()
    return file if len(file) <= _MAX_FILE_NAME else file[:150] + _SHORTENED + blake3(name.encode()).hexdigest(16)
