"""`Store.stats`: count raw and stored bytes by run, tensor and codec, without reading any payload."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial

from gradstore.blocks.database import Database
from gradstore.codecs import compression_ratio
from gradstore.errors import CorruptError
from gradstore.history import refs
from gradstore.history.node import TAPE, Node
from gradstore.history.payload import Chunk, Entry
from gradstore.history.walk import Progress, check_progress, reachable
from gradstore.ipld.link import Link
from gradstore.runtime.reprs import short_repr


@dataclass(frozen=True, slots=True)
class Usage:
    """The raw size of unexpired tensors, and the bytes that store them. Bytes that versions share count once."""

    versions: int
    raw_bytes: int
    stored_bytes: int

    __repr__ = short_repr

    @property
    def ratio(self) -> float:
        return compression_ratio(self.raw_bytes, self.stored_bytes)


@dataclass(frozen=True, slots=True)
class Stats:
    """The result of `Store.stats`. `total` and `runs` count nodes and chunks; `tensors` and `codecs` only chunks."""

    total: Usage
    runs: dict[str, Usage]
    """By ref name, or by CID for an unnamed head."""
    tensors: dict[str, Usage]
    """By name; an attachment's tensors are `attachment:name`."""
    codecs: dict[str, Usage]
    """By name; "tape" has the gradients that are rebuilt from a tape."""
    disk_bytes: int
    """The size of the whole store's files, including LMDB's overhead; 0 for a remote."""
    expired: int
    """How many of the versions have expired."""

    def __repr__(self) -> str:
        return short_repr(self, "total", "expired", "disk_bytes", "runs")


@dataclass(slots=True)
class _Counter:
    versions: set[Link] = field(default_factory=set)
    raw_bytes: int = 0
    slices: set[Chunk] = field(default_factory=set)
    bases: set[Link] = field(default_factory=set)

    def add(self, version: Link, raw_bytes: int, slices: list[Chunk]) -> None:
        self.versions.add(version)
        self.raw_bytes += raw_bytes
        self.slices.update(slices)

    def add_bases(self, base: Link | None, read: Callable[[Link], tuple[Link | None, list[Chunk]]]) -> None:
        """Count a chain of bases, since the versions that wrote them may have expired or belong to another run."""
        while base and base not in self.bases:
            self.bases.add(base)
            base, slices = read(base)
            self.slices.update(slices)

    def usage(self) -> Usage:
        return Usage(len(self.versions), self.raw_bytes, sum(chunk.length for chunk in self.slices))


def count_usage(database: Database, runs: Mapping[str, Link] | None, progress: Progress | None) -> Stats:
    """The usage of the histories of `runs`, or of every ref and unnamed head."""
    progress = check_progress(progress)
    try:
        return _count(runs, progress, database)
    except CorruptError:  # a gc may have deleted a dropped history meanwhile, so retry in one transaction
        return database.read(partial(_count, runs, progress))


def _count(runs: Mapping[str, Link] | None, progress: Progress, database: Database) -> Stats:
    if runs is None:
        runs = {refs.root_name(key): link for key, link in database.records(refs.read_roots).items()}
    members: dict[Link, list[_Counter]] = defaultdict(list)
    total, by_run = _Counter(), {name: _Counter() for name in runs}
    for name, head in runs.items():
        for link in reachable(database, [head]):
            members[link].append(by_run[name])
    by_tensor: dict[str, _Counter] = defaultdict(_Counter)
    by_codec: dict[str, _Counter] = defaultdict(_Counter)
    read_base, expired = lru_cache(16)(partial(_read_base, database)), 0
    for done, (link, run_counters) in enumerate(members.items(), 1):
        node, counters = Node(database, link), (total, *run_counters)
        nodes, raw_bytes, slices, is_expired = [link], 0, [], node.is_expired()
        expired += is_expired
        for attachment, content in node.contents.items():
            nodes += content.links()
            for name, (_, arrays) in content.schema.tensors.items():
                for array in arrays:
                    entry, size = content.entry(array), content.schema.arrays[array].nbytes
                    nodes += entry.page_links(database)
                    if is_expired:
                        continue
                    chunks = entry.read_chunks(database)
                    for counter in (
                        by_tensor[f"{attachment}:{name}" if attachment else name],
                        by_codec[TAPE if attachment is None and name in node.taped_names else entry.codec_name],
                    ):
                        counter.add(link, size, chunks)
                        counter.add_bases(entry.base, partial(read_base, with_nodes=False))
                    for counter in counters:
                        counter.add_bases(entry.base, partial(read_base, with_nodes=True))
                    raw_bytes += size
                    slices += chunks
        slices += _as_chunks(database, nodes)
        for counter in counters:
            counter.add(link, raw_bytes, slices)
        progress(done, len(members))
    return Stats(total.usage(), _usages(by_run), _usages(by_tensor), _usages(by_codec), database.disk_bytes(), expired)


def _read_base(database: Database, base: Link, with_nodes: bool) -> tuple[Link | None, list[Chunk]]:
    entry = Entry.from_node(database.node(base))
    nodes = [base, *entry.page_links(database)] if with_nodes else []
    return entry.base, entry.read_chunks(database) + _as_chunks(database, nodes)


def _as_chunks(database: Database, nodes: list[Link]) -> list[Chunk]:
    """Each node as a slice of its whole block, so that nodes and chunks are deduplicated and summed alike."""
    return [Chunk(link, 0, database.size(link) or 0) for link in nodes]


def _usages(counters: Mapping[str, _Counter]) -> dict[str, Usage]:
    return {name: counter.usage() for name, counter in counters.items()}
