"""Cut an array into tiles: the rectangles that are coded, cached and decoded on their own."""

import math
from functools import lru_cache

from gradstore.values.dtypes import Array, Spec
from gradstore.values.words import as_words, contiguous

TILE_BYTES = 1 << 20
TILE_COLUMNS = 4096  # a wider tile has too few rows to pay for its column scales
MIN_COLUMNS = 16  # and a narrower matrix too few columns for its row scales
MAX_KERNEL = 11


class Grid:
    """An array's words as a matrix, and the tiles of that, numbered row by row."""

    def __init__(self, rows: int, columns: int, tile_rows: int, tile_columns: int) -> None:
        self.rows, self.columns = self.size = rows, columns
        self._tile_rows, self._tile_columns = tile_rows, tile_columns
        self._across = _ceil(columns, tile_columns)
        self.count = _ceil(rows, tile_rows) * self._across

    def view(self, matrix: Array, tile: int) -> Array:
        """A view of one tile."""
        if self.count == 1:
            return matrix
        top, left = self.corner(tile)
        return matrix[top : top + self._tile_rows, left : left + self._tile_columns]

    def shape(self, tile: int) -> tuple[int, int]:
        top, left = self.corner(tile)
        return min(self._tile_rows, self.rows - top), min(self._tile_columns, self.columns - left)

    def corner(self, tile: int) -> tuple[int, int]:
        return tile // self._across * self._tile_rows, tile % self._across * self._tile_columns


@lru_cache(4096)
def grid(spec: Spec) -> Grid:
    """The grid of an array. It depends on dtype and shape alone, so a tile lines up with its base's."""
    words = spec.nbytes // spec.dtype.word_size
    if not words:
        return Grid(0, 0, 1, 1)
    # Of the ways to split the axes in two, the squarest finds the channels of most layers.
    splits = (math.prod(spec.shape[:axis]) for axis in range(max(len(spec.shape), 1)))
    rows = min(splits, key=lambda rows: max(rows, words // rows))
    if len(spec.shape) > 2 and max(spec.shape[2:]) <= MAX_KERNEL:  # a convolution, though it may have few outputs
        rows = spec.shape[0]
    if words // rows < MIN_COLUMNS:
        rows = 1
    columns, capacity = words // rows, TILE_BYTES // spec.dtype.word_size
    per_item = spec.dtype.itemsize // spec.dtype.word_size
    widest = max(TILE_COLUMNS, capacity // rows) // per_item
    tile_columns = _even_part(columns // per_item, widest) * per_item
    return Grid(rows, columns, _even_part(rows, capacity // tile_columns), tile_columns)


def as_matrix(array: Array, spec: Spec) -> Array:
    """The matrix of an array's words: a view, unless the array's strides allow none."""
    return as_words(array, spec).reshape(grid(spec).size)


def cut(matrix: Array, spec: Spec, tile: int) -> Array:
    """One tile of a matrix: contiguous, little-endian and read-only."""
    return read_only(contiguous(grid(spec).view(matrix, tile), spec))


def read_only(array: Array) -> Array:
    """A read-only view. Kernels get all their inputs so, or numba would compile each of them twice."""
    view = array.view()
    view.setflags(write=False)
    return view


def _ceil(total: int, part: int) -> int:
    return -(-total // part)


def _even_part(total: int, most: int) -> int:
    return _ceil(total, _ceil(total, most))
