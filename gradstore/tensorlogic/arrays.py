"""Convert tensors to plain NumPy arrays, for arithmetic."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gradstore.codecs import tiles
from gradstore.values.dtypes import Array
from gradstore.values.forms import Source, to_numpy

PIECE_ELEMENTS = 1 << 18


def dense_array(source: Source) -> Array:
    """A tensor of any framework and layout as a dense NumPy array."""
    pairs = zip(source.load(), source.form.arrays, strict=True)
    return to_numpy(source.form, [np.ascontiguousarray(tiles.as_matrix(*pair), pair[1].dtype.word) for pair in pairs])


def wide_type(dtypes: Iterable[np.dtype[Any]]) -> np.dtype[Any]:
    """The dtype in which to accumulate sums of these dtypes."""
    return np.dtype(np.complex128 if any("complex" in dtype.name for dtype in dtypes) else np.float64)


def widened(array: Array) -> Array:
    return array.astype(wide_type([array.dtype]), copy=False)


def pieces(size: int, length: int = PIECE_ELEMENTS) -> Iterator[slice]:
    """Slices that cover a flat array, so that only one piece at a time is converted to float64."""
    return (slice(start, start + length) for start in range(0, size, length))
