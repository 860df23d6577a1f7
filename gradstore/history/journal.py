"""The journal: while a gc is under way, writers note each version that they lead a ref or head to."""

from gradstore.blocks.records import Records
from gradstore.ipld.link import Link

PREFIX = b"moved:"


def note(records: Records, version: Link) -> None:
    if records.state.collector:
        records.put(PREFIX + str(version).encode(), version.binary)


def take(records: Records, most: int) -> list[Link]:
    """Read some, and strike them out."""
    versions = []
    for key in records.keys(PREFIX, most):
        versions.append(Link(records.get(key) or b""))
        records.delete(key)
    return versions
