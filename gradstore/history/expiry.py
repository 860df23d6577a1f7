"""Expiry marks: the records that tell a payload that was let go from one that is lost."""

from gradstore.blocks.records import Records
from gradstore.ipld.link import Link

PREFIX = b"expired:"


def is_expired(records: Records, version: Link) -> bool:
    return records.get(_key(version)) is not None


def mark(records: Records, version: Link) -> None:
    records.put(_key(version), version.binary)


def unmark(records: Records, version: Link) -> None:
    records.delete(_key(version))


def _key(version: Link) -> bytes:
    return PREFIX + str(version).encode()
