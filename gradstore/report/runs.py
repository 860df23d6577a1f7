"""Read the data that the report shows about a run: statistics, findings and stored sizes."""

from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from gradstore.analysis.arguments import Span
from gradstore.analysis.scan import FIELDS, scan_series
from gradstore.analysis.series import Series, read_series
from gradstore.errors import parsing
from gradstore.history.lists import StoredList, read_lists
from gradstore.history.node import Node
from gradstore.history.version_records import EXPIRED
from gradstore.history.walk import Progress
from gradstore.tensorlogic import Finding
from gradstore.values.dtypes import Array

MAX_LOSSES = 3

Owner = tuple[str | None, str]
"""A row of the size table: `(None, tensor name)`, or `(attachment name, "")` for a whole attachment."""


class Size(NamedTuple):
    raw: int
    stored: int


@dataclass(slots=True)
class Run:
    name: str
    span: Span
    series: Series
    findings: list[Finding]
    sizes: dict[Owner, Size]

    def losses(self) -> dict[str, Array]:
        """The numeric meta whose key contains "loss" but not "scale". The key "loss" itself comes first."""
        keys = dict.fromkeys(key for meta in self.series.metas for key in meta)
        named = [key for key in keys if isinstance(key, str) and "loss" in key.lower() and "scale" not in key.lower()]
        columns = ((key, self.series.meta_numbers(key)) for key in sorted(named, key="loss".__ne__))
        return dict(islice(((key, values) for key, values in columns if np.isfinite(values).any()), MAX_LOSSES))

    def heat_map_norms(self) -> Array:
        """Each tensor's norms: the backward norm where there is one, and infinity where a value is not finite."""
        tensors, backward = self.series.tensors, self.series.backward
        norms = tensors["norm"].copy()
        for name, row in backward.rows.items():
            if name in tensors.rows:
                np.copyto(norms[tensors.rows[name]], measured := backward["norm"][row], where=~np.isnan(measured))
        norms[tensors["nonfinite"] > 0] = np.inf
        return norms


def read_run(span: Span, progress: Progress | None) -> Run:
    sizes = _SizeCounter()
    series = read_series(span, FIELDS, None, progress, sizes.add)
    name = f"...{span.where[-8:]}" if span.where == str(span.head.link) else span.where
    return Run(name, span, series, scan_series(span, series), sizes.totals())


def norm_gaps(a: Series, b: Series) -> tuple[Array, Array]:
    """At each step that both runs have, the largest relative difference between the norms of a tensor."""
    steps, columns_a, columns_b = np.intersect1d(a.steps, b.steps, return_indices=True)
    gaps = np.full(len(steps), np.nan)
    with np.errstate(all="ignore"):
        for name in a.tensors.rows.keys() & b.tensors.rows.keys():
            x = a.tensors["norm"][a.tensors.rows[name], columns_a]
            y = b.tensors["norm"][b.tensors.rows[name], columns_b]
            np.fmax(gaps, abs(x - y) / np.maximum(x, y), out=gaps)
    return steps, np.where(gaps > 0, gaps, np.nan)


@dataclass(slots=True, eq=False)
class _Layout:
    """The owner and the raw size of each array in a schema."""

    schema: Any
    owners: list[int]
    raw: list[int]
    latest_payload: Any = None


class _SizeCounter:
    """Counts raw and stored bytes by tensor. `Store.stats` counts much more, and is too slow for a long run.

    A chunk that several versions share counts once. To keep memory small, chunks are identified by a 64-bit hash.
    """

    def __init__(self) -> None:
        self._owners: dict[Owner, int] = {}
        self._layouts: dict[str | None, _Layout] = {}
        self._raw: Counter[int] = Counter()
        self._chunks = array("q")  # triples of (owner, hash, length)

    def add(self, nodes: Sequence[Node]) -> None:
        """Count these versions, except those that have expired."""
        has_expired = nodes[0].database.records(EXPIRED.may_exist)
        uses: Counter[_Layout] = Counter()
        payloads: list[tuple[_Layout, Any]] = []
        chunks: list[int] = []
        with parsing("a payload at or after version", nodes[0].link):
            for node in (each for each in nodes if not (has_expired and each.is_expired())):
                for attachment, field in (*node.fields.get("attachments", {}).items(), (None, node.fields["value"])):
                    if field["payload"]:
                        uses[layout := self._layout(node, attachment, field["schema"])] += 1
                        if field["payload"] != layout.latest_payload:
                            layout.latest_payload = field["payload"]
                            payloads.append((layout, layout.latest_payload))
            database = nodes[0].database
            for (layout, _), entries in zip(payloads, read_lists(database, [row[1] for row in payloads]), strict=True):
                for owner, entry in zip(layout.owners, entries, strict=True):
                    rows = entry.get("chunks", ())
                    for block, offset, length in StoredList(database, rows).items() if type(rows) is dict else rows:
                        chunks += owner, hash((owner, block, offset, length)), length
            self._chunks.fromlist(chunks)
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
