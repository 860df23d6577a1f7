"""Raw and stored bytes by tensor along one line. `Store.stats` tallies far more, and is too slow for a long run."""

from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gradstore.errors import parsing
from gradstore.history.lists import StoredList, read_lists
from gradstore.history.node import Node
from gradstore.history.version_records import EXPIRED

Owner = tuple[str | None, str]
"""None and the name of one of the value's tensors, or the name of a whole attachment and ""."""


class Size(NamedTuple):
    raw: int
    stored: int


@dataclass(slots=True, eq=False)
class _Layout:
    """The arrays of the values that have one schema."""

    schema: Any
    owners: list[int]
    raw: list[int]
    payload: Any = None
    """Of the latest of those values."""


class Sizes:
    """A chunk that versions share counts once. A 64-bit hash stands for each, to keep memory small."""

    def __init__(self) -> None:
        self._owners: dict[Owner, int] = {}
        self._layouts: dict[str | None, _Layout] = {}
        self._raw: Counter[int] = Counter()
        self._chunks = array("q")  # owner, hash, length

    def add(self, nodes: Sequence[Node]) -> None:
        """Expired versions are left out."""
        has_marks = nodes[0].database.records(EXPIRED.may_exist)
        uses: Counter[_Layout] = Counter()
        payloads: list[tuple[_Layout, Any]] = []
        with parsing("a payload at or after version", nodes[0].link):
            for node in (each for each in nodes if not (has_marks and each.is_expired())):
                for attachment, field in (*node.fields.get("attachments", {}).items(), (None, node.fields["value"])):
                    if field["payload"]:
                        uses[layout := self._layout(node, attachment, field["schema"])] += 1
                        if field["payload"] != layout.payload:
                            layout.payload = field["payload"]
                            payloads.append((layout, layout.payload))
            database, chunks = nodes[0].database, self._chunks
            for (layout, _), entries in zip(payloads, read_lists(database, [row[1] for row in payloads]), strict=True):
                for owner, entry in zip(layout.owners, entries, strict=True):
                    rows = entry.get("chunks", [])
                    for block, offset, length in rows if type(rows) is list else StoredList(database, rows).items():
                        chunks.fromlist([owner, hash((owner, block, offset, length)), length])
        for layout, count in uses.items():
            for owner, raw in zip(layout.owners, layout.raw, strict=True):
                self._raw[owner] += count * raw

    def totals(self) -> dict[Owner, Size]:
        owners, hashes, lengths = np.frombuffer(self._chunks, np.int64).reshape(-1, 3).T
        first = np.unique(hashes, return_index=True)[1]
        stored = np.bincount(owners[first], lengths[first], len(self._owners))
        return {owner: Size(self._raw[number], int(stored[number])) for owner, number in self._owners.items()}

    def _layout(self, node: Node, attachment: str | None, stored_schema: Any) -> _Layout:
        if attachment not in self._layouts or self._layouts[attachment].schema != stored_schema:
            schema = node.content(attachment, str(node.link)).schema
            names = (name if attachment is None else "" for name, each in schema.tensors.items() for _ in each.arrays)
            owners = [self._owners.setdefault((attachment, name), len(self._owners)) for name in names]
            self._layouts[attachment] = _Layout(stored_schema, owners, [spec.nbytes for spec in schema.arrays])
        return self._layouts[attachment]
