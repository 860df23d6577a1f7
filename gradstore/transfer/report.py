"""What a transfer did."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from multiformats import CID

from gradstore.ipld.link import Link


@dataclass(frozen=True, slots=True)
class TransferReport:
    refs: dict[str, CID] = field(default_factory=dict)
    """The refs that travelled, under their names and at their versions on the receiving side."""
    heads: tuple[CID, ...] = ()
    """The versions that travelled without a name."""
    versions: int = 0
    """How many travelled."""
    blocks: int = 0
    """How many the receiving side lacked, or had damaged."""
    moved_bytes: int = 0
    """Of those blocks."""
    roots: tuple[CID, ...] = ()
    """The manifests, by which IPFS tools know a CAR file, or each ref that was pushed to IPFS."""


@dataclass(slots=True)
class Tally:
    """A report in the making."""

    refs: dict[str, Link] = field(default_factory=dict)
    heads: list[Link] = field(default_factory=list)
    versions: int = 0
    blocks: int = 0
    moved_bytes: int = 0
    roots: list[Link] = field(default_factory=list)

    def count(self, sizes: Iterable[int]) -> None:
        for size in sizes:
            self.blocks += 1
            self.moved_bytes += size

    def name(self, refs: Mapping[str, Link], heads: Iterable[Link] = ()) -> None:
        self.refs.update(refs)
        self.heads += heads

    def report(self) -> TransferReport:
        refs = {name: link.cid() for name, link in self.refs.items()}
        heads, roots = (tuple(link.cid() for link in links) for links in (self.heads, self.roots))
        return TransferReport(refs, heads, self.versions, self.blocks, self.moved_bytes, roots)
