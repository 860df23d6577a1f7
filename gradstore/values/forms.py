"""How a dense, sparse or quantized tensor maps to stored arrays, and how those become a NumPy array."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gradstore.errors import CorruptError, FormatVersionError, natural, typed
from gradstore.runtime.floats import ieee_floats
from gradstore.values.dtypes import DTYPES, Array, DType, Spec, stored_dtype
from gradstore.values.words import from_words

MAX_DIMENSIONS = 63  # NumPy's 64, less the axis that `as_words` adds


class Form(NamedTuple):
    """A tensor's layout, dtype and shape, as a schema records them.

    | layout | options | stored arrays |
    |---|---|---|
    | dense | | the values |
    | coo | sparse dimensions, stored elements, 1 if coalesced | the elements' values, their indices |
    | affine | the axis, if the scales are per channel | the integers, the scales, the zero points |
    """

    layout: str
    dtype: DType
    shape: tuple[int, ...]
    options: tuple[int, ...] = ()

    @property
    def arrays(self) -> tuple[Spec, ...]:
        if self.layout == "dense":
            return (Spec(self.dtype, self.shape),)
        if self.layout == "coo":
            dimensions, nnz, _ = self.options
            return Spec(self.dtype, (nnz, *self.shape[dimensions:])), Spec(DTYPES["int64"], (dimensions, nnz))
        integers = {"qint8": "int8", "qint32": "int32"}.get(self.dtype.name, "uint8")
        channels = tuple(self.shape[axis] for axis in self.options)
        return Spec(DTYPES[integers], self.shape), Spec(DTYPES["float64"], channels), Spec(DTYPES["int64"], channels)

    def to_fields(self) -> list[Any]:
        return [self.layout, self.dtype.name, list(self.shape), *self.options]

    @staticmethod
    def from_fields(fields: Sequence[Any]) -> "Form":
        layout, dtype, shape, *options = fields
        if layout not in ("dense", "coo", "affine"):
            raise FormatVersionError(f"this release does not know the layout {layout!r}; upgrade gradstore")
        if len(typed(shape, list)) > MAX_DIMENSIONS:
            raise ValueError(f"a shape of {len(shape)} dimensions")
        return Form(layout, stored_dtype(dtype), tuple(map(natural, shape)), tuple(map(natural, options)))


@dataclass(frozen=True, slots=True)
class Source:
    """A tensor that is being put."""

    form: Form
    load: Callable[[], Sequence[Array]]
    """Returns the stored arrays. A GPU tensor is copied only by this call, which bounds the host memory."""
    copy: "Callable[[], Source] | None" = None
    """For a GPU tensor: starts an asynchronous copy, which later writes to the tensor do not affect."""


@dataclass(frozen=True, slots=True)
class StreamedSource(Source):
    """A tensor that is not in memory. Each `load` reads it from a file or a store, so hold few of them at once."""


def to_numpy(form: Form, arrays: Sequence[Array]) -> Array:
    """The dense NumPy array of a tensor, from the words of its stored arrays."""
    if form.layout == "dense":
        return from_words(arrays[0], *form.arrays)
    parts = list(map(from_words, arrays, form.arrays))
    if form.layout == "coo":
        values, indices = parts
        check_indices(form, indices)
        dense = np.zeros(form.shape, values.dtype)
        if not values.size:
            return dense
        rows = dense.reshape(math.prod(form.shape[: len(indices)]), *values.shape[1:])
        positions = np.ravel_multi_index((np.zeros(len(values), np.intp), *indices), (1, *form.shape[: len(indices)]))
        is_first = np.zeros(len(values), bool)
        is_first[np.unique(positions, return_index=True)[1]] = True
        rows[positions[is_first]] = values[is_first]  # copied, not added to zero, so that every bit survives
        with ieee_floats():
            np.add.at(rows, positions[~is_first], values[~is_first])
        return dense
    integers, scales, zero_points = parts
    along = [size if axis in form.options else 1 for axis, size in enumerate(form.shape)]
    steps = (integers - zero_points.reshape(along)).astype(np.float32)
    with ieee_floats():
        return np.asarray(steps * scales.reshape(along).astype(np.float32))


def points_outside(form: Form, indices: Array) -> bool:
    """Whether any of a sparse tensor's indices lies outside its shape."""
    sizes = np.array(form.shape[: len(indices)]).reshape(-1, 1)
    return bool(((indices < 0) | (indices >= sizes)).any())


def check_indices(form: Form, indices: Array) -> None:
    """Refuse stored indices that point outside their tensor."""
    if points_outside(form, indices):
        raise CorruptError(f"a sparse tensor of shape {form.shape} has an index outside that shape")
