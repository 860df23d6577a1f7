"""Read the steps, meta and statistics of a whole line of versions into arrays, without a payload."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from gradstore.history.ancestry import onward
from gradstore.history.lists import StoredList
from gradstore.history.meta import decode_meta
from gradstore.history.node import Node
from gradstore.history.summary import RECORD, checked
from gradstore.history.walk import Progress
from gradstore.ipld.link import Link
from gradstore.runtime.forks import no_fork
from gradstore.tensorlogic.recorded import read_backward
from gradstore.values.dtypes import Array
from gradstore.values.names import matching

BATCH_BYTES = 4 << 20
PROGRESS_VERSIONS = 500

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
    head: Node, height: int, fields: Sequence[str], patterns: list[str] | None = None, progress: Progress | None = None
) -> Series:
    """Of the line of `head` from `height` up, and of the tensors that match `patterns`."""
    length = max(head.height + 1 - height, 0)
    tensors, backward = Matrices(RECORD, fields, length), Matrices(_BACKWARD_RECORD, ["norm"], length)
    series = Series(np.empty(length, np.int64), [], [], tensors, backward, {}, [])
    schema, arrays, order = None, 0, None
    with no_fork():
        for column, node in enumerate(onward(head, height)):
            series.steps[column] = node.step
            series.links.append(node.link)
            series.metas.append(decode_meta(node.fields["meta"]) if "meta" in node.fields else {})
            if len(node.parents) > 1:
                series.merges.append(column)
            value = node.fields["value"]
            if not column or value.get("schema") != schema:
                schema, arrays = value.get("schema"), len(node.value.schema.arrays)
                places = {name: tensor.arrays[0] for name, tensor in node.value.schema.tensors.items()}
                tensors.expect(_chosen(places, patterns))
            tensors.add(column, checked(StoredList(node.database, value.get("summary")).joined(), arrays))
            if measured := read_backward(node):
                if order is None or measured[0] != order:
                    order = measured[0]
                    backward.expect(_chosen({name: place for place, name in enumerate(order)}, patterns))
                backward.add(column, measured[1])
                series.backward_orders[column] = order
            if progress and (column % PROGRESS_VERSIONS == 0 or column + 1 == length):
                progress(column + 1, length)
    return series


def _chosen(places: dict[str, int], patterns: list[str] | None) -> dict[str, int]:
    if patterns is None:
        return places
    names = set(chain.from_iterable(matching(pattern, places) for pattern in patterns))
    return {name: place for name, place in places.items() if name in names}
