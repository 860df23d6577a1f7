"""The boundary of a partial history: the records that tell an ancestor that was left out from one that is lost.

Each holds that version's node, its *outline*, and so do those that its skip links lead to. That is enough to check the
first version that is here, and to give new versions the same skip links as in a whole history.
"""

from gradstore.blocks.database import RecordReader
from gradstore.blocks.records import Records
from gradstore.ipld.link import Link

PREFIX = b"outline:"


def outline(records: RecordReader, version: Link) -> bytes | None:
    return records.get(key(version))


def versions(records: RecordReader) -> list[Link]:
    return [link for each in records.keys(PREFIX) if (link := version_of(each))]


def version_of(key: bytes) -> Link | None:
    return Link.parse(key.removeprefix(PREFIX).decode(errors="replace"))


def are_any(records: RecordReader) -> bool:
    return records.may_hold(PREFIX)


def add(records: Records, version: Link, node: bytes) -> None:
    records.put(key(version), node)


def remove(records: Records, version: Link) -> bool:
    """Whether it was marked."""
    return records.delete(key(version))


def key(version: Link) -> bytes:
    return PREFIX + str(version).encode()
