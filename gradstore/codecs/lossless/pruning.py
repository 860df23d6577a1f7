"""Prune a tile: leave out the rows and columns that are all zero or, with a base, unchanged."""

from dataclasses import dataclass

import numpy as np

from gradstore.codecs.streams import Reader, Writer
from gradstore.codecs.tiles import read_only
from gradstore.errors import CorruptError
from gradstore.runtime.jit import kernel
from gradstore.values.dtypes import Array

MIN_PRUNED_SHARE = 1 / 128
MIN_LINE_WORDS = 8  # pruning a shorter row or column saves less than its mask costs


@dataclass(frozen=True, slots=True)
class Pruning:
    """Masks of the rows and columns that are kept. Their intersection, the *core*, is encoded as a smaller tile."""

    rows: Array
    columns: Array

    @staticmethod
    def of(live: Array) -> "Pruning | None":
        """The pruning that keeps every non-zero element of `live`, or None if it would remove too little."""
        rows, columns = live.max(axis=1) != 0, live.max(axis=0) != 0
        for mask, length in ((rows, len(columns)), (columns, len(rows))):
            if length < MIN_LINE_WORDS or np.count_nonzero(mask) > len(mask) * (1 - MIN_PRUNED_SHARE):
                mask[:] = True
        return None if rows.all() and columns.all() else Pruning(rows, columns)

    @property
    def shape(self) -> tuple[int, int]:
        return int(np.count_nonzero(self.rows)), int(np.count_nonzero(self.columns))

    def write(self, body: Writer) -> None:
        body.stream(np.packbits(np.concatenate([self.rows, self.columns]), bitorder="little"))

    @staticmethod
    def read(reader: Reader, shape: tuple[int, ...]) -> "Pruning":
        bits = np.unpackbits(reader.stream((sum(shape) + 7) // 8), count=sum(shape), bitorder="little").view(bool)
        pruning = Pruning(bits[: shape[0]], bits[shape[0] :])
        if 0 in pruning.shape:
            raise CorruptError("a pruned chunk keeps no row or no column")
        return pruning

    def gather(self, tile: Array) -> Array:
        if self.columns.all():
            return read_only(tile[self.rows])
        core = np.empty(self.shape, tile.dtype)
        _gather(read_only(tile), *self._indices(), core)
        return read_only(core)

    def scatter(self, core: Array, out: Array) -> None:
        if self.columns.all():
            out[self.rows] = core
        else:
            _scatter(core, *self._indices(), out)

    def _indices(self) -> tuple[Array, Array]:
        return np.flatnonzero(self.rows).astype(np.uint32), np.flatnonzero(self.columns).astype(np.uint32)


@kernel
def _gather(tile: Array, rows: Array, columns: Array, core: Array) -> None:
    for i in range(len(rows)):
        row = rows[i]
        for j in range(len(columns)):
            core[i, j] = tile[row, columns[j]]


@kernel
def _scatter(core: Array, rows: Array, columns: Array, out: Array) -> None:
    for i in range(len(rows)):
        row = rows[i]
        for j in range(len(columns)):
            out[row, columns[j]] = core[i, j]
