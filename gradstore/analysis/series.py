"""Read the steps, meta and statistics of many versions into arrays, without reading any payload."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from gradstore.analysis.arguments import Names, Span
from gradstore.errors import parsing
from gradstore.history.ancestry import onward
from gradstore.history.content import SUMMARY_DTYPE, checked_summaries
from gradstore.history.lists import read_lists
from gradstore.history.meta import decode_meta
from gradstore.history.node import Node
from gradstore.history.walk import Progress, check_progress
from gradstore.ipld.link import Link
from gradstore.runs.attachments import backward_list, unpack_backward
from gradstore.runtime.forks import no_fork
from gradstore.values.dtypes import Array
from gradstore.values.names import matching, patterns_of, select

BATCH_BYTES = 4 << 20
VERSIONS_AT_ONCE = 32


class Statistics:
    """For each field, a float64 matrix of tensors (rows) by versions (columns), with NaN where a tensor is missing.

    For speed, consecutive versions that have the same tensors are buffered and copied into the matrices together.
    """

    def __init__(self, record: np.dtype[Any], fields: Sequence[str], length: int, patterns: list[str] | None) -> None:
        self.rows: dict[str, int] = {}
        """Each tensor's row, in order of first appearance."""
        self._record, self._length, self._patterns = record, length, patterns
        self._matrices = {field: np.empty((0, length)) for field in fields}
        self._record_indices: list[int] = []
        self._record_rows: list[int] = []
        self._buffer: dict[int, bytes] = {}

    def set_layout(self, indices: dict[str, int]) -> None:
        """Give the index of each tensor's record in the versions that are added next."""
        self._flush()
        if self._patterns is not None:
            selected = {name for pattern in self._patterns for name in matching(pattern, indices)}
            indices = {name: index for name, index in indices.items() if name in selected}
        self._record_indices = list(indices.values())
        self._record_rows = [self.rows.setdefault(name, len(self.rows)) for name in indices]
        for field, matrix in self._matrices.items():
            if (missing := len(self.rows) - len(matrix)) > 0:
                new_rows = np.full((max(missing, len(matrix) // 4), self._length), np.nan)
                self._matrices[field] = np.concatenate([matrix, new_rows]) if len(matrix) else new_rows

    def add(self, column: int, records: bytes) -> None:
        self._buffer[column] = records
        if len(self._buffer) * len(records) >= BATCH_BYTES:
            self._flush()

    def __getitem__(self, field: str) -> Array:
        self._flush()
        return self._matrices[field][: len(self.rows)]

    def total_norm(self) -> Array:
        """For each version, the L2 norm of the finite values of all tensors together, or NaN if it has no tensor."""
        total = np.zeros(self._length)
        for row in self["norm"]:
            np.hypot(total, row, out=total, where=~np.isnan(row))
        return np.where(np.isnan(self["norm"]).all(axis=0), np.nan, total)

    def _flush(self) -> None:
        if self._buffer and self._record_indices:
            records = np.frombuffer(b"".join(self._buffer.values()), self._record).reshape(len(self._buffer), -1)
            for field, matrix in self._matrices.items():
                # A float64 holds 53 bits of a digest, which is enough to see that a tensor repeats.
                values = records[field][:, :, 0] >> np.uint64(11) if field == "digest" else records[field]
                matrix[np.ix_(self._record_rows, list(self._buffer))] = values[:, self._record_indices].T
        self._buffer.clear()


class Series:
    """The versions of a span, oldest first. A version's index is its *column*."""

    def __init__(self, length: int, fields: Sequence[str], patterns: list[str] | None) -> None:
        self.steps = np.empty(length, np.int64)
        self.links: list[Link] = []
        self.metas: list[dict[Any, Any]] = []
        self.tensors = Statistics(SUMMARY_DTYPE, fields, length, patterns)
        self.backward = Statistics(np.dtype([("norm", "<f8")]), ["norm"], length, patterns)
        """The norms that `record(backward=True)` measured during the backward pass."""
        self.backward_orders: dict[int, list[str]] = {}
        """By column, the tensor names in the order of the backward pass."""
        self.merges: list[int] = []
        """The columns of the versions that have several parents."""
        self._schema, self._array_count, self._order = object(), 0, list[str]()

    def extend(self, nodes: list[Node]) -> None:
        database, first = nodes[0].database, len(self.links)
        self.steps[first : first + len(nodes)] = [node.step for node in nodes]
        self.links.extend(node.link for node in nodes)
        self.metas.extend(decode_meta(node.fields["meta"]) if "meta" in node.fields else {} for node in nodes)
        self.merges.extend(column for column, node in enumerate(nodes, first) if len(node.parents) > 1)
        summaries = read_lists(database, [node.fields["value"]["summary"] for node in nodes])
        for column, (node, slices) in enumerate(zip(nodes, summaries, strict=True), first):
            if node.fields["value"]["schema"] != self._schema:
                self._schema, self._array_count = node.fields["value"]["schema"], len(node.value.schema.arrays)
                self.tensors.set_layout({name: each.arrays[0] for name, each in node.value.schema.tensors.items()})
            self.tensors.add(column, checked_summaries(b"".join(slices), self._array_count))

        measured = {column: field for column, node in enumerate(nodes, first) if (field := backward_list(node))}
        for column, slices in zip(measured, read_lists(database, list(measured.values())), strict=True):
            order, norms = unpack_backward(b"".join(slices))
            if order != self._order:
                self._order = order
                self.backward.set_layout({name: index for index, name in enumerate(order)})
            self.backward.add(column, norms)
            self.backward_orders[column] = self._order

    def meta_numbers(self, key: str) -> Array:
        """Each version's `meta[key]` as a float, or NaN if it is missing or not a real number."""
        values = (meta.get(key) for meta in self.metas)
        return np.array([each if isinstance(each, float) or fits_int64(each) else np.nan for each in values], float)


def fits_int64(value: object) -> bool:
    return isinstance(value, int) and abs(value) < 1 << 63


def read_series(
    span: Span,
    fields: Sequence[str],
    names: Names = None,
    progress: Progress | None = None,
    visit: Callable[[list[Node]], None] | None = None,
) -> Series:
    """Read the summary `fields` of the tensors in `names`. `visit` is called with each batch of nodes."""
    check_progress(progress)
    patterns = None if names is None else patterns_of(names)
    length, remaining = max(span.head.height + 1 - span.height, 0), onward(span.head, span.height)
    series = Series(length, fields, patterns)
    with no_fork():
        while nodes := list(islice(remaining, VERSIONS_AT_ONCE)):
            with parsing("a summary at or after version", nodes[0].link):
                series.extend(nodes)
            if visit:
                visit(nodes)
            if progress:
                progress(len(series.links), length)
        if patterns and length:  # raise for a pattern that matched nothing
            select(patterns, series.tensors.rows | span.head.value.schema.tensors, span.where)
    return series
