"""Lay out the DAG around some runs: one lane for each branch, and the points where lanes fork and merge."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from gradstore.blocks.database import Database, RecordReader
from gradstore.history import refs
from gradstore.history.ancestry import at_height, shared_length
from gradstore.history.node import Node
from gradstore.ipld.link import Link

MAX_LANES = 16


@dataclass(slots=True)
class Lane:
    """The first-parent chain from `first` to `tip`. No earlier lane has these versions."""

    first: Node
    tip: Node
    fork: "tuple[int, Node] | None"
    """The index of the lane that this lane forks from, and the version at the fork."""


@dataclass(slots=True)
class Graph:
    lanes: list[Lane] = field(default_factory=list)
    labels: dict[tuple[int, int], list[str]] = field(default_factory=dict)
    """The ref names of a version, by (lane, step)."""
    merges: list[tuple[tuple[int, int], tuple[int, int]]] = field(default_factory=list)
    """Edges from a second or later parent to its child, each given as (lane, step)."""
    left_out: int = 0
    """The number of branches that did not fit into `MAX_LANES`."""

    def locate(self, tip: Node, only_related: bool) -> tuple[int, int] | None:
        """Return the (lane, step) of `tip`, adding a lane if needed. `only_related` skips unrelated histories."""
        lengths = [shared_length(lane.tip, tip, attrgetter("link")) for lane in self.lanes]
        shared = max(lengths, default=0)
        if shared > tip.height:
            return lengths.index(shared), tip.step
        if only_related and not shared:
            return None
        if len(self.lanes) == MAX_LANES:
            self.left_out += 1
            return None
        fork = (lengths.index(shared), at_height(tip, shared - 1)) if shared else None
        self.lanes.append(Lane(at_height(tip, shared), tip, fork))
        return len(self.lanes) - 1, tip.step

    def label(self, name: str, tip: Node, only_related: bool) -> None:
        if (position := self.locate(tip, only_related)) and name not in self.labels.setdefault(position, []):
            self.labels[position].append(name)


def _tips(records: RecordReader) -> list[tuple[str, Link]]:
    named = [(name, link) for name in refs.ref_names(records) if (link := refs.read_ref(records, name))]
    return named + [(f"...{str(link)[-8:]}", link) for link in refs.read_heads(records)]


def graph_around(runs: Sequence[tuple[str, Node]], merges: Iterable[tuple[Database, Link]]) -> Graph:
    """Give lanes to the runs, then to the refs and unnamed heads that share a version with them, then to `merges`."""
    graph = Graph()
    for name, head in runs:
        graph.label(name, head, only_related=False)
    for database in dict.fromkeys(head.database for _, head in runs):
        for name, link in database.records(_tips):
            graph.label(name, Node(database, link), only_related=True)
    for database, link in merges:
        child = Node(database, link)
        if len(graph.lanes) == MAX_LANES:
            graph.left_out += len(child.parents) - 1
        elif target := graph.locate(child, only_related=False):
            parents = map(child.ancestor, child.parents[1:])
            sources = (graph.locate(parent, only_related=False) for parent in parents if not parent.is_outline)
            graph.merges += [(source, target) for source in sources if source]
    return graph
