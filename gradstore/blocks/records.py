"""Records: the small mutable values of a store, such as refs. LMDB has no checksums, so each record carries its own.

Damage can also hide a record completely. To detect that, the record `state` holds the XOR of all other checksums.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import lmdb
from blake3 import blake3

from gradstore.errors import CorruptError

CHECK_BYTES = 16
STATE_KEY = b"state"

_FIRST_KEY = b"c"  # block keys start with "b", so they all sort before the first record
_STATE = struct.Struct(f"<{CHECK_BYTES}s2Q")
_ADVICE = "restore the store from a copy, or let `rescue` rebuild its records"


class State(NamedTuple):
    """The content of the record `state`."""

    checksum: bytes = bytes(CHECK_BYTES)
    """The XOR of the checksums of all other records."""
    sweeps: int = 0
    """How many transactions have deleted blocks."""
    collector: int = 0
    """The random id of the running gc, or 0."""

    def toggled(self, sealed: bytes) -> "State":
        """The state after a sealed record has been added or removed."""
        checksum = int.from_bytes(self.checksum) ^ int.from_bytes(sealed[-CHECK_BYTES:])
        return State(checksum.to_bytes(CHECK_BYTES), self.sweeps, self.collector)


def seal(key: bytes, value: bytes) -> bytes:
    """Append a checksum to `value`. It covers the key too, so that a value under the wrong key is detected."""
    return value + blake3(len(key).to_bytes(2, "little") + key + value).digest(CHECK_BYTES)


def unseal(key: bytes, sealed: bytes) -> bytes:
    value = sealed[:-CHECK_BYTES]
    if seal(key, value) != sealed:
        raise CorruptError(f"the record {key.decode(errors='backslashreplace')!r} fails its checksum; {_ADVICE}")
    return value


def first_records(key: bytes, value: bytes) -> dict[bytes, bytes]:
    """The keys and values for a new database: one record, and the matching `state`."""
    sealed = seal(key, value)
    return {key: sealed, STATE_KEY: seal(STATE_KEY, _STATE.pack(*State().toggled(sealed)))}


class Records:
    """The records within one LMDB transaction. After changing any, call `save` before the commit."""

    def __init__(self, txn: lmdb.Transaction) -> None:
        self._txn = txn
        self._state: State | None = None
        self._changed = False

    def get(self, key: bytes) -> bytes | None:
        sealed = self._txn.get(key)
        return None if sealed is None else unseal(key, bytes(sealed))

    def put(self, key: bytes, value: bytes) -> None:
        self.state = self.state.toggled(sealed := seal(key, value))
        if (old := self._txn.replace(key, sealed)) is not None:
            self.state = self.state.toggled(bytes(old))

    def delete(self, key: bytes) -> bool:
        """Return whether the record existed."""
        if (old := self._txn.pop(key)) is not None:
            self.state = self.state.toggled(bytes(old))
        return old is not None

    def keys(self, prefix: bytes, most: int | None = None) -> list[bytes]:
        return list(islice(keys_under(self._txn, prefix), most))

    def may_hold(self, prefix: bytes) -> bool:
        return bool(self.keys(prefix, 1))

    @property
    def state(self) -> State:
        if self._state is None:
            if len(packed := self.get(STATE_KEY) or b"") != _STATE.size:
                raise CorruptError(f"the record 'state' is missing; {_ADVICE}")
            self._state = State._make(_STATE.unpack(packed))
        return self._state

    @state.setter
    def state(self, state: State) -> None:
        self._state, self._changed = state, True

    def save(self) -> None:
        if self._changed:
            self._txn.put(STATE_KEY, seal(STATE_KEY, _STATE.pack(*self.state)))

    def faults(self) -> list[CorruptError]:
        """An error for each damaged record; if there is none, an error if some record is hidden."""
        damaged, found = self._scan()
        if damaged:
            return list(damaged.values())
        try:
            if found.checksum != self.state.checksum or any(self._txn.get(key) is None for key, _ in self._items()):
                raise CorruptError(f"the records do not add up: a ref, head or expiry record is lost; {_ADVICE}")
        except CorruptError as error:
            return [error]
        return []

    def check(self) -> None:
        """Raise the first fault. Call this before deleting anything because no record refers to it."""
        if faults := self.faults():
            raise faults[0]

    def kinds(self) -> set[bytes]:
        """The prefixes of all keys, such as b"ref:"."""
        return {b"".join(key.partition(b":")[:2]) for key, _ in self._items()}

    def rebuild(self) -> list[bytes]:
        """Delete the damaged records, recompute `state` from the others, and return the deleted keys."""
        damaged, found = self._scan()
        for key in damaged:
            self._txn.delete(key)
        sweeps = 0
        with suppress(CorruptError):
            sweeps = self.state.sweeps
        self.state = State(found.checksum, sweeps + 1)  # makes a running put recheck its blocks, and a gc stop
        return list(damaged)

    def _scan(self) -> tuple[dict[bytes, CorruptError], State]:
        """The damaged records, and the state that the intact ones add up to."""
        damaged, found = {}, State()
        for key, sealed in self._items():
            try:
                unseal(key, sealed)
            except CorruptError as error:
                damaged[key] = error
            else:
                found = found if key == STATE_KEY else found.toggled(sealed)
        return damaged, found

    def _items(self) -> Iterator[tuple[bytes, bytes]]:
        cursor = self._txn.cursor()
        if cursor.set_range(_FIRST_KEY):
            for key, sealed in cursor.iternext():
                yield bytes(key), bytes(sealed)


def keys_under(txn: lmdb.Transaction, prefix: bytes) -> Iterator[bytes]:
    cursor = txn.cursor()
    if cursor.set_range(prefix):
        for key in map(bytes, cursor.iternext(values=False)):
            if not key.startswith(prefix):
                break
            yield key
