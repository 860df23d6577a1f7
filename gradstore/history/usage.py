"""Count raw and stored bytes, by run, tensor and codec, from nodes alone."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from gradstore.blocks.database import Database
from gradstore.codecs import compression_ratio
from gradstore.history import refs
from gradstore.history.content import Content
from gradstore.history.node import Node
from gradstore.history.payload import Chunk
from gradstore.history.walk import Progress, reachable
from gradstore.ipld.link import Link


@dataclass(frozen=True, slots=True)
class Usage:
    """What was put, and what that takes. Bytes that several versions share count once."""

    versions: int
    raw_bytes: int
    stored_bytes: int

    @property
    def ratio(self) -> float:
        return compression_ratio(self.raw_bytes, self.stored_bytes)


@dataclass(frozen=True, slots=True)
class Stats:
    """`total` and `runs` count nodes and chunks; `tensors` and `codecs` count chunks only."""

    total: Usage
    runs: dict[str, Usage]
    """By ref name, or by CID for an unnamed head."""
    tensors: dict[str, Usage]
    """By name; an attachment's tensors are `attachment:name`."""
    codecs: dict[str, Usage]
    disk_bytes: int
    """Of the whole store's files, with LMDB's own pages."""


@dataclass(slots=True)
class _Tally:
    versions: set[Link] = field(default_factory=set)
    raw_bytes: int = 0
    pieces: set[Chunk] = field(default_factory=set)

    def add(self, version: Link, raw_bytes: int, pieces: list[Chunk]) -> None:
        self.versions.add(version)
        self.raw_bytes += raw_bytes
        self.pieces.update(pieces)

    def usage(self) -> Usage:
        return Usage(len(self.versions), self.raw_bytes, sum(piece.length for piece in self.pieces))


def count_usage(database: Database, runs: Mapping[str, Link] | None, progress: Progress | None) -> Stats:
    """The usage of the histories of `runs`, or of every ref and unnamed head."""
    runs = database.records(refs.read_roots) if runs is None else runs
    members: dict[Link, list[_Tally]] = defaultdict(list)
    total, by_run = _Tally(), {name: _Tally() for name in runs}
    for name, head in runs.items():
        for link in reachable(database, [head]):
            members[link].append(by_run[name])
    by_tensor: dict[str, _Tally] = defaultdict(_Tally)
    by_codec: dict[str, _Tally] = defaultdict(_Tally)
    for done, (link, run_tallies) in enumerate(members.items(), 1):
        node = Node(database, link)
        nodes, raw_bytes, pieces = [link], 0, []
        contents: dict[str, Content] = {"": node.value} | {f"{name}:": each for name, each in node.attachments.items()}
        for prefix, content in contents.items():
            nodes += content.links()
            for name, (_, arrays) in content.schema.tensors.items():
                for array in arrays:
                    entry, size = content.entry(array), content.schema.arrays[array].nbytes
                    chunks = entry.read_chunks(database)
                    by_tensor[prefix + name].add(link, size, chunks)
                    by_codec[entry.codec].add(link, size, chunks)
                    nodes += entry.links(database)
                    raw_bytes += size
                    pieces += chunks
        pieces += [Chunk(each, 0, database.size(each) or 0) for each in nodes]
        for tally in (total, *run_tallies):
            tally.add(link, raw_bytes, pieces)
        if progress:
            progress(done, len(members))
    return Stats(total.usage(), _usages(by_run), _usages(by_tensor), _usages(by_codec), database.disk_bytes())


def _usages(tallies: Mapping[str, _Tally]) -> dict[str, Usage]:
    return {name: tally.usage() for name, tally in tallies.items()}
