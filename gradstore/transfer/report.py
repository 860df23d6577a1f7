"""The report of an export, import, push or pull."""

from collections.abc import Collection
from dataclasses import dataclass, field

from multiformats import CID

from gradstore.ipld.link import Link
from gradstore.runtime.reprs import short_repr


@dataclass(frozen=True, slots=True)
class TransferReport:
    """The result of `Store.export_car`, `import_car`, `push` or `pull`."""

    refs: dict[str, CID] = field(default_factory=dict)
    """The transferred refs, with the names and versions that they now have on the receiving side."""
    heads: tuple[CID, ...] = ()
    """The versions that were transferred as unnamed heads."""
    versions: int = 0
    """How many versions were transferred."""
    blocks: int = 0
    """How many blocks the receiving side lacked, or had only in a damaged copy."""
    moved_bytes: int = 0
    """The total size of those blocks."""
    roots: tuple[CID, ...] = ()
    """The CIDs that IPFS tools need: the manifest of a CAR file, or of each ref that was pushed to IPFS."""

    __repr__ = short_repr


@dataclass(slots=True)
class Totals:
    """Accumulates a `TransferReport` during a transfer."""

    refs: dict[str, Link] = field(default_factory=dict)
    heads: list[Link] = field(default_factory=list)
    versions: int = 0
    blocks: int = 0
    moved_bytes: int = 0
    roots: list[Link] = field(default_factory=list)

    def add_blocks(self, sizes: Collection[int]) -> None:
        self.blocks += len(sizes)
        self.moved_bytes += sum(sizes)

    def report(self) -> TransferReport:
        refs = {name: link.cid() for name, link in self.refs.items()}
        heads, roots = (tuple(link.cid() for link in links) for links in (self.heads, self.roots))
        return TransferReport(refs, heads, self.versions, self.blocks, self.moved_bytes, roots)
