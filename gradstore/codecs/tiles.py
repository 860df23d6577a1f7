"""Cut an array into tiles: the rectangles that are coded, cached and decoded on their own."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from gradstore.values.dtypes import Array, Spec
from gradstore.values.words import as_words

TILE_BYTES = 1 << 20
TILE_COLUMNS = 4096  # a wider tile has too few rows to pay for its column scales
MIN_COLUMNS = 16  # and a narrower matrix too few columns for its row scales


@dataclass(frozen=True, slots=True)
class Grid:
    """An array's words as a matrix, and the tiles of that, numbered row by row."""

    rows: int
    columns: int
    tile_rows: int
    tile_columns: int

    def __len__(self) -> int:
        return _ceil(self.rows, self.tile_rows) * _ceil(self.columns, self.tile_columns)

    def bounds(self, tile: int) -> tuple[slice, slice]:
        down, across = divmod(tile, _ceil(self.columns, self.tile_columns))
        top, left = down * self.tile_rows, across * self.tile_columns
        return slice(top, min(top + self.tile_rows, self.rows)), slice(
            left, min(left + self.tile_columns, self.columns)
        )

    def shape(self, tile: int) -> tuple[int, int]:
        rows, columns = self.bounds(tile)
        return rows.stop - rows.start, columns.stop - columns.start


@lru_cache(4096)
def grid(spec: Spec) -> Grid:
    """The grid of an array. It depends on dtype and shape alone, so a tile lines up with its base's."""
    words = spec.nbytes // spec.dtype.word_size
    if not words:
        return Grid(0, 0, 1, 1)
    # Of the ways to split the axes in two, the squarest finds the channels of most layers.
    splits = (math.prod(spec.shape[:axis]) for axis in range(max(len(spec.shape), 1)))
    rows = min(splits, key=lambda rows: max(rows, words // rows))
    if words // rows < MIN_COLUMNS:
        rows = 1
    columns, capacity = words // rows, TILE_BYTES // spec.dtype.word_size
    per_item = spec.dtype.itemsize // spec.dtype.word_size
    widest = max(TILE_COLUMNS, capacity // rows) // per_item
    tile_columns = _even_part(columns // per_item, widest) * per_item
    return Grid(rows, columns, _even_part(rows, capacity // tile_columns), tile_columns)


def as_matrix(array: Array, spec: Spec) -> Array:
    """The matrix of an array's words: a view, unless the array's strides allow none."""
    layout = grid(spec)
    return as_words(array, spec).reshape(layout.rows, layout.columns)


def empty_matrix(spec: Spec) -> Array:
    layout = grid(spec)
    return np.empty((layout.rows, layout.columns), spec.dtype.word)


def cut(matrix: Array, spec: Spec, tile: int) -> Array:
    """One tile of a matrix: contiguous, little-endian and read-only."""
    return frozen(np.require(matrix[grid(spec).bounds(tile)], spec.dtype.word, "CA"))


@contextmanager
def filling(matrix: Array, spec: Spec, tile: int) -> Iterator[Array]:
    """A contiguous array to decode one tile of `matrix` into: the tile itself where that is contiguous."""
    place = matrix[grid(spec).bounds(tile)]
    out = place if place.flags.c_contiguous else np.empty(place.shape, place.dtype)
    yield out
    if out is not place:
        place[...] = out


def frozen(array: Array) -> Array:
    """A read-only view. Kernels get all their inputs so, or numba would compile each of them twice."""
    view = array.view()
    view.flags.writeable = False
    return view


def _ceil(total: int, part: int) -> int:
    return -(-total // part)


def _even_part(total: int, most: int) -> int:
    return _ceil(total, _ceil(total, most))
