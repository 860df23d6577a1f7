"""Expiry marks: the records that tell a payload that was let go from one that is lost."""

from gradstore.blocks.records import Records
from gradstore.errors import CorruptError
from gradstore.ipld.link import Link

PREFIX = b"expired:"


def is_expired(records: Records, version: Link) -> bool:
    return records.get(_key(version)) is not None


def has_payload(records: Records, version: Link) -> bool:
    """For a writer, to whom a damaged mark only costs the delta."""
    try:
        return not is_expired(records, version)
    except CorruptError:
        return False


def mark(records: Records, version: Link) -> None:
    records.put(_key(version), version.binary)


def unmark(records: Records, version: Link) -> None:
    records.delete(_key(version))


def _key(version: Link) -> bytes:
    return PREFIX + str(version).encode()
