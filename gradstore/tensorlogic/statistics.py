"""Measure tensors: norm, mean, largest magnitude, and the counts of zeros and of non-finite values."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradstore.codecs import tiles
from gradstore.runtime.floats import ieee_floats
from gradstore.values.dtypes import Array, DType, Spec, from_numpy
from gradstore.values.forms import Form, to_numpy


class Measures(NamedTuple):
    """Statistics of a tile or an array. The floats cover only finite values. A complex mean keeps its real part."""

    norm: float
    mean: float
    max_abs: float
    zeros: int
    nonfinite: int
    finite: int


def measure(tile: Array, dtype: DType) -> Measures:
    if dtype.mantissa:
        from gradstore.tensorlogic.float_sums import float_sums

        squares, total, largest, zeros, nonfinite = float_sums(tile.reshape(-1), dtype.mantissa)
        finite = tile.size - nonfinite
        return Measures(math.sqrt(squares), total / max(finite, 1), largest, zeros, nonfinite, finite)
    with ieee_floats(), np.errstate(all="ignore"):
        return _measure_any(tile.reshape(-1).view(dtype.numpy), dtype)


def _measure_any(values: Array, dtype: DType) -> Measures:
    count = len(values)
    if "complex" in dtype.name:
        wide = values.astype(np.result_type(values.dtype if dtype.itemsize > 4 else np.complex64, np.complex128))
    else:
        wide = values.astype(values.dtype if dtype.itemsize > 8 else np.float64, copy=False)
    magnitudes = np.abs(wide)
    if not math.isfinite(largest := magnitudes.max()):
        wide = wide[np.isfinite(wide)]
        magnitudes = np.abs(wide)
        largest = magnitudes.max(initial=0)
    zeros = len(wide) - np.count_nonzero(magnitudes)
    norm = mean = 0.0
    if largest > 0:  # scaled, so that squares neither overflow nor vanish
        norm = float(largest * np.sqrt(np.square(magnitudes / largest).sum()))
        mean = float(largest * (wide.real / largest).mean())
    return Measures(norm, mean, float(largest), int(zeros), count - len(wide), len(wide))


def combine(parts: Sequence[Measures]) -> Measures:
    if len(parts) == 1:
        return parts[0]
    finite = sum(part.finite for part in parts)
    with ieee_floats():
        return Measures(
            math.hypot(*(part.norm for part in parts)),
            sum((part.mean * (part.finite / finite) for part in parts if part.finite), 0.0),
            max((part.max_abs for part in parts), default=0.0),
            sum(part.zeros for part in parts),
            sum(part.nonfinite for part in parts),
            finite,
        )


def measure_all(matrix: Array, spec: Spec) -> Measures:
    return combine([measure(tiles.cut(matrix, spec, tile), spec.dtype) for tile in range(tiles.grid(spec).count)])


def measure_composite(form: Form, matrices: Sequence[Array]) -> Measures:
    """The statistics of the dense equivalent of a sparse or quantized tensor."""
    arrays = [np.ascontiguousarray(matrix) for matrix in matrices]
    size = math.prod(form.shape)
    if form.layout == "coo":  # sum repeated indices without making it dense
        dimensions, nnz, _ = form.options
        indices = arrays[1].reshape(dimensions, nnz)
        positions = np.unique(indices, axis=1, return_inverse=True)[1] if indices.size else np.zeros(nnz, np.int64)
        form = Form("coo", form.dtype, (int(positions.max(initial=-1)) + 1, *form.shape[dimensions:]), (1, nnz, 0))
        arrays[1] = positions.astype(np.int64)
    with np.errstate(all="ignore"):
        dense = to_numpy(form, arrays)
    spec = Spec(from_numpy(dense.dtype), dense.shape)
    implied = size - dense.size
    return combine([measure_all(tiles.as_matrix(dense, spec), spec), Measures(0.0, 0.0, 0.0, implied, 0, implied)])
