"""Expiry marks: the records that tell a payload that was let go from one that is lost."""

from gradstore.blocks.database import RecordReader
from gradstore.blocks.records import Records
from gradstore.errors import CorruptError
from gradstore.ipld.link import Link

PREFIX = b"expired:"


def is_expired(records: RecordReader, version: Link) -> bool:
    return records.get(key(version)) is not None


def has_payload(records: RecordReader, version: Link) -> bool:
    """For a writer, to whom a damaged expiry record only costs the delta."""
    try:
        return not is_expired(records, version)
    except CorruptError:
        return False


def add(records: Records, version: Link) -> None:
    records.put(key(version), version.binary)


def remove(records: Records, version: Link) -> bool:
    """Whether it was marked."""
    return records.delete(key(version))


def key(version: Link) -> bytes:
    return PREFIX + str(version).encode()
