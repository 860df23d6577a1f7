"""What a log record says about a ref in a bucket or a shared folder, and the ref's list of expired versions."""

from collections.abc import Collection
from typing import Any, NamedTuple

from gradstore.blocks.remote.generations import NAME_BYTES, content_name
from gradstore.blocks.remote.index import MAX_SEGMENT_ROWS, Segment
from gradstore.blocks.remote.objects import Objects, RangeReader
from gradstore.blocks.remote.reflog import RefUpdate
from gradstore.errors import CorruptError, natural, parsing, typed
from gradstore.ipld.link import LINK_BYTES, Link


class RefState(NamedTuple):
    tip: Link
    expired: bytes
    """The name of the list of expired versions; empty if there is none."""
    outlines: dict[Link, bytes]
    segments: list[Segment]
    generation: int
    policy: bytes
    """What the ref's last `expire` released; empty if there was none."""

    @staticmethod
    def of(update: RefUpdate, where: str) -> "RefState":
        with parsing("the ref", repr(update.name), "of", where):
            value = typed(update.value, dict)
            segments = [Segment(typed(name, bytes), natural(rows)) for name, rows in value["index"]]
            if any(segment.rows > MAX_SEGMENT_ROWS for segment in segments):
                raise ValueError(f"an index segment declares more than {MAX_SEGMENT_ROWS} rows")
            outlines = {Link.to_node(typed(node, bytes)): node for node in value["outlines"]}
            tip, expired = typed(value["tip"], Link), typed(value["expired"], bytes)
            generation, policy = natural(value.get("generation", 0)), typed(value.get("policy", b""), bytes)
            return RefState(tip, expired, outlines, segments, generation, policy)

    def to_value(self) -> dict[str, Any]:
        return {
            "tip": self.tip,
            "expired": self.expired,
            "outlines": [self.outlines[link] for link in sorted(self.outlines)],
            "index": [list(segment) for segment in self.segments],
            "generation": self.generation,
            "policy": self.policy,
        }


def expired_path(name: bytes) -> str:
    return f"expired/{name.hex()}"


def read_expired(reader: RangeReader, name: bytes) -> set[Link]:
    if not name:
        return set()
    if content_name(data := bytes(reader.read(expired_path(name)))) != name[:NAME_BYTES]:
        raise CorruptError(f"{expired_path(name)} in {reader.objects.where} is damaged")
    return {Link(data[at : at + LINK_BYTES]) for at in range(0, len(data), LINK_BYTES)}


def write_expired(objects: Objects, versions: Collection[Link], generation: int, previous: bytes) -> bytes:
    """Store a list of expired versions unless it equals the list named `previous`, and return its name."""
    if not versions:
        return b""
    name = content_name(data := b"".join(sorted(link.binary for link in versions)), generation)
    if name[:NAME_BYTES] == previous[:NAME_BYTES]:
        return previous
    objects.write(expired_path(name), data)
    return name
