"""The codec `powersgd`."""

import math
from dataclasses import dataclass

import numpy as np

from gradstore.codecs import options
from gradstore.codecs.lossy.base import Hints, LossyCodec, Parts, Shape, part
from gradstore.codecs.lossy.floats import largest, unit_of
from gradstore.errors import CorruptError
from gradstore.runtime.deferred import deferred_kernel
from gradstore.values.dtypes import Array

COLD_ITERATIONS = 4
SPARE_COLUMNS = 4  # they speed the iteration up, and cover what a warm start has no part of


@dataclass(frozen=True, kw_only=True)
class PowerSGD(LossyCodec):
    """Vogels et al., 2019: factors of rank `rank` of the tensor as a matrix, with its first axis as the rows.

    Parts: `p`, whose columns are orthonormal, and `q`; the matrix is `p @ q.T`. One power iteration starts from the
    `q` of the step before; without one there are several. Vectors stay exact, as do matrices that are no
    larger than their factors.
    """

    rank: int = 4
    seed: int | None = None

    id = "powersgd"
    contractive = True
    warm_parts = ("q",)

    def __post_init__(self) -> None:
        options.integer(self, "rank", 1)
        options.seed(self)

    def compress(self, values: Array, hints: Hints) -> Parts | None:
        if values.ndim < 2 or self.rank * (len(values) + values.size // len(values)) >= values.size:
            return None
        from gradstore.codecs.lossless.subspace import orthonormalise
        from gradstore.runtime.gemm import product  # BLAS rounds by its thread count, which the CID must not follow

        def orthonormal(rows: Array) -> Array:
            orthonormalise(rows := np.array(rows, order="C"))
            return rows

        unit = unit_of(largest(values))
        matrix = values.reshape(len(values), -1) / np.float64(unit)
        q = hints.generator().standard_normal((self.rank + SPARE_COLUMNS, matrix.shape[1]))
        earlier = hints.earlier.get("q")
        is_warm = earlier is not None and earlier.shape == (q.shape[1], self.rank) and 0 < largest(earlier) < math.inf
        if earlier is not None and is_warm:
            q[: self.rank] = earlier.T / np.float64(largest(earlier))
        for _ in range(1 if is_warm else COLD_ITERATIONS):  # with the factors' columns as rows
            p = orthonormal(product(matrix, orthonormal(q).T).T)
            q = product(matrix.T, p.T).T
        strongest = np.linalg.svd(product(q, orthonormal(q).T)).U[:, : self.rank]
        p, q = product(p.T, strongest).astype(values.dtype), (product(q.T, strongest) * unit).astype(values.dtype)
        return {"p": p, "q": q} if np.isfinite(q).all() else None

    @staticmethod
    def decompress(parts: Parts, shape: Shape) -> Array:
        if len(shape) < 2:
            raise CorruptError("a vector has no factors")
        p = part(parts, "p", "f", (shape[0], None))
        q = part(parts, "q", "f", (math.prod(shape[1:]), p.shape[1]))
        matrix = np.empty((len(p), len(q)), np.float64 if p.itemsize == 8 else np.float32)
        _add_up(np.ascontiguousarray(p, np.float64), np.ascontiguousarray(q.T, np.float64), matrix)
        return matrix


@deferred_kernel
def _add_up(p: Array, q_rows: Array, matrix: Array) -> None:
    """Each value is 0 + p0 * q0 + p1 * q1 + ..., one rounded operation at a time. BLAS would choose its own order."""
    row = np.empty(matrix.shape[1], np.float64)
    for i in range(len(p)):
        row[:] = 0
        for k in range(len(q_rows)):
            weight, q = p[i, k], q_rows[k]
            for j in range(len(row)):
                row[j] += weight * q[j]
        for j in range(len(row)):
            matrix[i, j] = row[j]
