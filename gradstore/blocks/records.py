"""Records: the small mutable values of a store. LMDB has no checksums, so each carries its own."""

from collections.abc import Iterator

import lmdb
from blake3 import blake3

from gradstore.errors import CorruptError

CHECK_BYTES = 16


def seal(key: bytes, value: bytes) -> bytes:
    """`value` with a checksum that also ties it to its key."""
    return value + blake3(len(key).to_bytes(2, "little") + key + value).digest(CHECK_BYTES)


def unseal(key: bytes, sealed: bytes) -> bytes:
    value = sealed[:-CHECK_BYTES]
    if seal(key, value) != sealed:
        raise CorruptError(f"the record {key.decode(errors='backslashreplace')!r} fails its checksum")
    return value


class Records:
    """The records as one transaction sees them."""

    def __init__(self, txn: lmdb.Transaction) -> None:
        self._txn = txn

    def get(self, key: bytes) -> bytes | None:
        sealed = self._txn.get(key)
        return None if sealed is None else unseal(key, bytes(sealed))

    def put(self, key: bytes, value: bytes) -> None:
        self._txn.put(key, seal(key, value))

    def delete(self, key: bytes) -> None:
        self._txn.delete(key)

    def keys(self, prefix: bytes) -> list[bytes]:
        return list(keys_under(self._txn, prefix))


def keys_under(txn: lmdb.Transaction, prefix: bytes) -> Iterator[bytes]:
    cursor = txn.cursor()
    if cursor.set_range(prefix):
        for key in map(bytes, cursor.iternext(values=False)):
            if not key.startswith(prefix):
                break
            yield key
