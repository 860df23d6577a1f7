import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from gradstore.codecs.base import IntRange
from gradstore.codecs.lossy.base import Hints, LossyCodec, Parts, Seed, Shape, part
from gradstore.codecs.lossy.floats import largest, unit_of
from gradstore.errors import CorruptError
from gradstore.runtime.deferred import deferred_kernel
from gradstore.values.dtypes import Array

COLD_ITERATIONS = 4
SPARE_COLUMNS = 4  # oversampling: it speeds up convergence, and finds directions that a warm start lacks


@dataclass(frozen=True, kw_only=True)
class PowerSGD(LossyCodec):
    """PowerSGD (Vogels et al., 2019): a low-rank approximation, with the tensor's first axis as the matrix's rows.

    One power iteration starts from the previous step's `q`; without that, several are run. Vectors stay exact, and
    so do matrices that are no larger than their factors. Example: `"powersgd:rank=4"`.
    Parts: `p`, whose columns are orthonormal, and `q`. The matrix is `p @ q.T`.
    """

    rank: Annotated[int, IntRange(1)] = 4
    seed: Seed = None

    id = "powersgd"
    contractive = True
    warm_parts = ("q",)

    def compress(self, values: Array, hints: Hints) -> Parts | None:
        if values.ndim < 2 or self.rank * (len(values) + values.size // len(values)) >= values.size:
            return None
        from gradstore.codecs.lossless.subspace import orthonormalise
        from gradstore.runtime.gemm import product  # BLAS would make the CID depend on the thread count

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
        for _ in range(1 if is_warm else COLD_ITERATIONS):  # p and q are transposed in this loop
            p = orthonormal(product(matrix, orthonormal(q).T).T)
            q = product(matrix.T, p.T).T
        strongest = np.linalg.svd(product(q, orthonormal(q).T)).U[:, : self.rank]
        p, q = product(p.T, strongest).astype(values.dtype), (product(q.T, strongest) * unit).astype(values.dtype)
        return {"p": p, "q": q} if np.isfinite(q).all() else None

    @staticmethod
    def decompress(parts: Parts, shape: Shape) -> Array:
        if len(shape) < 2:
            raise CorruptError("a powersgd payload needs a tensor with at least two axes")
        p = part(parts, "p", "f", (shape[0], None))
        q = part(parts, "q", "f", (math.prod(shape[1:]), p.shape[1]))
        matrix = np.empty((len(p), len(q)), np.float64 if p.itemsize == 8 else np.float32)
        _ordered_product(np.ascontiguousarray(p, np.float64), np.ascontiguousarray(q.T, np.float64), matrix)
        return matrix


@deferred_kernel
def _ordered_product(p: Array, q_rows: Array, matrix: Array) -> None:
    """Compute 0 + p0 * q0 + p1 * q1 + ... one IEEE operation at a time, in that order. BLAS would choose its own."""
    row = np.empty(matrix.shape[1], np.float64)
    for i in range(len(p)):
        row[:] = 0
        for k in range(len(q_rows)):
            weight, q = p[i, k], q_rows[k]
            for j in range(len(row)):
                row[j] += weight * q[j]
        for j in range(len(row)):
            matrix[i, j] = row[j]
