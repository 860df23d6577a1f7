"""The refs of a remote. Each ref is an append-only log, and a push moves it by creating the next numbered update.

So compare-and-swap needs only create-if-absent, which buckets, shared folders and Kubo's files all offer.
`log/NAME/N` is update N. `refs/NAME` is a copy of a recent update, from which readers search forward.
An update without a value says that the ref does not exist. docs/format.md calls an update a "log record".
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
from gradstore.runtime.threads import overlapped

_MAX_FILE_NAME = 200
_SHORTENED = "=="  # in a file name, separates the start of a long ref name from its hash
_DROPPED = "=dropped"  # ends the name of an empty object in `refs/`, for a ref that may have no value
_ANNOUNCED = "new"
_SEAL_KEY = b"entry"


class RefUpdate(NamedTuple):
    name: str
    number: int
    value: Any

    def to_bytes(self) -> bytes:
        return seal(_SEAL_KEY, dagcbor.encode({"format": FORMAT, **self._asdict()}))


class RefLog:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._copies: dict[str, RefUpdate | None] = {}
        self._newest: dict[str, RefUpdate | None] = {}

    def names(self, with_dropped: bool = False) -> list[str]:
        """The names of all refs. A ref may have a log but no copy in `refs/`, if a push was killed or is running."""
        copies, logs = set(self._objects.names("refs")), set(self._objects.names("log"))
        first_updates = (
            self._load(f"log/{file}/0", None) or self._load(f"log/{file}/{_ANNOUNCED}", None) for file in logs - copies
        )
        uncopied = {update.name for update in first_updates if update}
        names = uncopied.union(filter(None, map(self._ref_name, (f for f in copies if not f.endswith(_DROPPED)))))
        unsure = [name for name in names if name in uncopied or _file_name(name) + _DROPPED in copies]
        if not with_dropped:
            names -= {name for name, exists in zip(unsure, overlapped(self._exists, unsure), strict=True) if not exists}
        return sorted(names)

    def check(self) -> None:
        """Raise CorruptError if a lost update hides later ones, whose objects would look like garbage."""
        for file in self._objects.names("log"):
            numbers = [int(each) for each in self._objects.names(f"log/{file}") if each.isascii() and each.isdigit()]
            if numbers and (last := self._load(f"log/{file}/{max(numbers)}", None)):
                is_listed = min(numbers) == 0 or self._objects.size(f"refs/{file}")
                if not is_listed or not (newest := self.newest(last.name)) or newest.number < last.number:
                    raise CorruptError(f"log/{file} in {self._objects.where} has lost a record")

    def read(self, name: str) -> RefUpdate | None:
        """The newest update of a ref that exists."""
        return update if (update := self.newest(name)) and update.value is not None else None

    def newest(self, name: str) -> RefUpdate | None:
        if not self._newest.get(name):
            self._newest[name] = self._copies[name] = self._load(f"refs/{_file_name(name)}", name)
        newest = self._newest[name]
        while following := self._load(_log_name(name, number := newest.number + 1 if newest else 0), name):
            if following.number != number:
                raise CorruptError(f"update {number} of the ref {name!r} in {self._objects.where} has the wrong number")
            self._newest[name] = newest = following
        return newest

    def announce(self, name: str) -> None:
        """Make the name of a ref that has no log yet visible, so that a gc can fence it."""
        self._objects.write(f"log/{_file_name(name)}/{_ANNOUNCED}", RefUpdate(name, 0, None).to_bytes())

    def last_read(self, name: str) -> RefUpdate | None:
        """What `newest` returned last, without a request."""
        return self._newest[name]

    def swap(self, name: str, old: RefUpdate | None, value: Any) -> bool:
        """Set the ref to `value` if its newest update is still `old`, and return whether that happened."""
        if value is None:
            self._objects.write(f"refs/{_file_name(name)}{_DROPPED}", b"")
        if not self._create(update := RefUpdate(name, old.number + 1 if old else 0, value)):
            return False
        self._newest[name] = update
        self.publish(name)
        return True

    def publish(self, name: str) -> None:
        """Bring the copy in `refs/` up to date with the log."""
        if (newest := self._newest[name]) and newest != self._copies.get(name):
            self._objects.write(f"refs/{_file_name(name)}", newest.to_bytes())
            self._copies[name] = newest

    def _create(self, update: RefUpdate) -> bool:
        path, data = _log_name(update.name, update.number), update.to_bytes()
        try:
            # If the request was retried, the object that already exists may be our own.
            return self._objects.create(path, data) or bytes(self._objects.read(path) or b"") == data
        except StorageError as error:
            found = None
            with suppress(StorageError):
                found = self._objects.read(path)
            if found is None:
                raise StorageError(f"{error}; the ref may or may not have moved, so try again") from None
            return bytes(found) == data

    def _exists(self, name: str) -> bool:
        """A damaged ref counts, so that `verify` finds it."""
        with suppress(CorruptError):
            return self.read(name) is not None
        return True

    def _ref_name(self, file: str) -> str | None:
        """The inverse of `_file_name`; None if no ref name maps to `file`."""
        if _SHORTENED in file:
            update = self._load(f"refs/{file}", None) or self._load(f"log/{file}/0", None)
            return update.name if update else None
        name = re.sub(rb"=([0-9a-f]{2})", lambda found: bytes([int(found[1], 16)]), file.encode(errors="replace"))
        return text if _file_name(text := name.decode(errors="replace")) == file else None

    def _load(self, path: str, name: str | None) -> RefUpdate | None:
        if (found := self._objects.read(path)) is None:
            return None
        data, what = bytes(found[:-CHECK_BYTES]), f"{path} in {self._objects.where}"
        if seal(_SEAL_KEY, data) != found:
            hint = "; delete it, and it is rebuilt from the log" if path.startswith("refs/") else ""
            raise CorruptError(f"{what} fails its checksum{hint}")
        with parsing(what):
            fields = dagcbor.decode(data)
            check_format(natural(fields["format"]), what)
            if name not in (None, typed(fields["name"], str)):
                raise ValueError("it belongs to another ref")
            return RefUpdate(fields["name"], natural(fields["number"]), fields["value"])


def _log_name(name: str, number: int) -> str:
    return f"log/{_file_name(name)}/{number}"


def _file_name(name: str) -> str:
    """Escape a ref's name for any bucket or case-insensitive file system. Escaping `/` lets `a` and `a/b` coexist."""
    file = re.sub(rb"[^a-z0-9_.-]", lambda found: b"=%02x" % found[0][0], name.encode()).decode()
    return file if len(file) <= _MAX_FILE_NAME else file[:150] + _SHORTENED + blake3(name.encode()).hexdigest(16)
