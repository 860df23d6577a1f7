"""Split an array into tiles: rectangles of up to 1 MiB that are encoded, cached and decoded independently.

Codecs see an array as a matrix of *words*, which are unsigned integers that hold the bits of its elements.
"""

import math
from functools import lru_cache

from gradstore.values.dtypes import Array, Spec
from gradstore.values.words import as_words, contiguous

TILE_BYTES = 1 << 20
TILE_COLUMNS = 4096  # a wider tile has too few rows to repay the bytes of its column scales
MIN_COLUMNS = 16  # a narrower matrix has too few columns to repay the bytes of its row scales
MAX_KERNEL = 11  # the largest kernel size for which an array is treated as a convolution's weight


class Grid:
    """The size of an array's matrix and the layout of its tiles, which are numbered row by row."""

    def __init__(self, rows: int, columns: int, tile_rows: int, tile_columns: int) -> None:
        self.rows, self.columns = self.size = rows, columns
        self._tile_rows, self._tile_columns = tile_rows, tile_columns
        self._across = _ceil(columns, tile_columns)
        self.count = _ceil(rows, tile_rows) * self._across

    def view(self, matrix: Array, tile: int) -> Array:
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
    """The grid of an array. It depends only on dtype and shape, so the tiles of an array and its base line up."""
    words = spec.nbytes // spec.dtype.word_size
    if not words:
        return Grid(0, 0, 1, 1)
    # Split the axes into rows and columns so that the matrix is closest to square. In most layers, rows are channels.
    splits = (math.prod(spec.shape[:axis]) for axis in range(max(len(spec.shape), 1)))
    rows = min(splits, key=lambda rows: max(rows, words // rows))
    if len(spec.shape) > 2 and max(spec.shape[2:]) <= MAX_KERNEL:  # a convolution: one row per output channel
        rows = spec.shape[0]
    if words // rows < MIN_COLUMNS:
        rows = 1
    columns, capacity = words // rows, TILE_BYTES // spec.dtype.word_size
    per_item = spec.dtype.itemsize // spec.dtype.word_size
    widest = max(TILE_COLUMNS, capacity // rows) // per_item
    tile_columns = _even_part(columns // per_item, widest) * per_item
    return Grid(rows, columns, _even_part(rows, capacity // tile_columns), tile_columns)


def as_matrix(array: Array, spec: Spec) -> Array:
    """The array as a matrix of words. This is a view if the array's strides allow one, and otherwise a copy."""
    return as_words(array, spec).reshape(grid(spec).size)


def cut(matrix: Array, spec: Spec, tile: int) -> Array:
    """One tile of a matrix: contiguous, little-endian and read-only."""
    return read_only(contiguous(grid(spec).view(matrix, tile), spec))


def read_only(array: Array) -> Array:
    """A read-only view. Kernels take all inputs read-only, since numba compiles again for writable ones."""
    view = array.view()
    view.setflags(write=False)
    return view


def _ceil(total: int, part: int) -> int:
    return -(-total // part)


def _even_part(total: int, most: int) -> int:
    """The part size that splits `total` evenly into the fewest parts of at most `most`."""
    return _ceil(total, _ceil(total, most))
