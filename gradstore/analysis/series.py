"""Read the steps, meta and statistics of a whole line of versions into arrays, without a payload."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np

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
from gradstore.values.names import matching

BATCH_BYTES = 4 << 20
VERSIONS_AT_ONCE = 32

_BACKWARD_RECORD = np.dtype([("norm", "<f8")])


class Matrices:
    """For each field, a float64 matrix of tensors by versions, with NaN where a version lacks the tensor.

    Versions in a row that have the same tensors are filled in together, which is what makes a long run fast.
    """

    def __init__(self, record: np.dtype[Any], fields: Sequence[str], length: int) -> None:
        self.rows: dict[str, int] = {}
        """Each tensor's row, in the order in which they first appear."""
        self._record, self._length = record, length
        self._matrices = {field: np.empty((0, length)) for field in fields}
        self._places: list[int] = []
        self._batch: list[bytes] = []
        self._columns: list[int] = []
        self._targets: list[int] = []

    def expect(self, places: dict[str, int]) -> None:
        """Say which record is whose, in the versions that follow."""
        self._flush()
        self._places = list(places.values())
        self._targets = [self.rows.setdefault(name, len(self.rows)) for name in places]
        for field, matrix in self._matrices.items():
            if (lacking := len(self.rows) - len(matrix)) > 0:
                more = np.full((max(lacking, len(matrix) // 4), self._length), np.nan)
                self._matrices[field] = np.concatenate([matrix, more]) if len(matrix) else more

    def add(self, column: int, records: bytes) -> None:
        self._columns.append(column)
        self._batch.append(records)
        if len(self._batch) * len(records) >= BATCH_BYTES:
            self._flush()

    def __getitem__(self, field: str) -> Array:
        self._flush()
        return self._matrices[field][: len(self.rows)]

    def _flush(self) -> None:
        if self._batch and self._places:
            records = np.frombuffer(b"".join(self._batch), self._record).reshape(len(self._batch), -1)
            for field, matrix in self._matrices.items():
                # A double holds 53 bits of a digest, which is enough to see a tensor repeat.
                values = records[field][:, :, 0] >> np.uint64(11) if field == "digest" else records[field]
                matrix[np.ix_(self._targets, self._columns)] = values[:, self._places].T
        self._batch, self._columns = [], []


@dataclass(frozen=True, slots=True)
class Series:
    """A line of versions, oldest first."""

    steps: Array
    links: list[Link]
    metas: list[dict[Any, Any]]
    tensors: Matrices
    backward: Matrices
    """The norms that `record(backward=True)` took."""
    backward_orders: dict[int, list[str]]
    """By column, the names in the order in which the backward pass met them."""
    merges: list[int]
    """The columns of the versions with more than one parent."""

    def numbers(self, key: str) -> Array:
        """One key of the meta, with NaN where it is missing or no real number."""
        values = (meta.get(key) for meta in self.metas)
        return np.array(
            [each if isinstance(each, float) or is_small_integer(each) else np.nan for each in values], float
        )


def is_small_integer(value: object) -> bool:
    return isinstance(value, int) and abs(value) < 1 << 63


def total_norm(tensors: Matrices) -> Array:
    """The L2 norm of the finite values of all tensors together; NaN for a version that has none."""
    norms = tensors["norm"]
    total = np.zeros(norms.shape[1])
    for row in norms:
        np.hypot(total, row, out=total, where=~np.isnan(row))
    return np.where(np.isnan(norms).all(axis=0), np.nan, total)


def read_series(
    head: Node,
    height: int,
    fields: Sequence[str],
    patterns: list[str] | None = None,
    progress: Progress | None = None,
    visit: Callable[[list[Node]], None] | None = None,
) -> Series:
    """Of the line of `head` from `height` up, and of the tensors that match `patterns`. `visit` sees every node."""
    check_progress(progress)
    length, line = max(head.height + 1 - height, 0), onward(head, height)
    reader = _Reader(length, fields, patterns)
    with no_fork():
        while nodes := list(islice(line, VERSIONS_AT_ONCE)):
            with parsing("the statistics at or after version", nodes[0].link):
                reader.read(nodes)
            if visit:
                visit(nodes)
            if progress:
                progress(len(reader.series.links), length)
    return reader.series


class _Reader:
    def __init__(self, length: int, fields: Sequence[str], patterns: list[str] | None) -> None:
        tensors, backward = Matrices(SUMMARY_DTYPE, fields, length), Matrices(_BACKWARD_RECORD, ["norm"], length)
        self.series = Series(np.empty(length, np.int64), [], [], tensors, backward, {}, [])
        self._patterns = patterns
        self._schema, self._arrays, self._order = object(), 0, list[str]()

    def read(self, nodes: list[Node]) -> None:
        series, database, first = self.series, nodes[0].database, len(self.series.links)
        series.steps[first : first + len(nodes)] = [node.step for node in nodes]
        series.links.extend(node.link for node in nodes)
        series.metas.extend(decode_meta(node.fields["meta"]) if "meta" in node.fields else {} for node in nodes)
        series.merges.extend(column for column, node in enumerate(nodes, first) if len(node.parents) > 1)
        summaries = read_lists(database, [node.fields["value"]["summary"] for node in nodes])
        for column, (node, slices) in enumerate(zip(nodes, summaries, strict=True), first):
            if node.fields["value"]["schema"] != self._schema:
                schema = node.value.schema
                self._schema, self._arrays = node.fields["value"]["schema"], len(schema.arrays)
                series.tensors.expect(self._chosen({name: each.arrays[0] for name, each in schema.tensors.items()}))
            series.tensors.add(column, checked_summaries(b"".join(slices), self._arrays))

        measured = {column: field for column, node in enumerate(nodes, first) if (field := backward_list(node))}
        for column, slices in zip(measured, read_lists(database, list(measured.values())), strict=True):
            order, norms = unpack_backward(b"".join(slices))
            if order != self._order:
                self._order = order
                series.backward.expect(self._chosen({name: place for place, name in enumerate(order)}))
            series.backward.add(column, norms)
            series.backward_orders[column] = self._order

    def _chosen(self, places: dict[str, int]) -> dict[str, int]:
        if self._patterns is None:
            return places
        names = set(chain.from_iterable(matching(pattern, places) for pattern in self._patterns))
        return {name: place for name, place in places.items() if name in names}
