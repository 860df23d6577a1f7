"""Find the strongest directions of a matrix, by subspace iteration. Only encoding does this, so it may round freely."""

import numpy as np

from gradstore.runtime.gemm import product
from gradstore.runtime.jit import summing_kernel
from gradstore.values.dtypes import Array

SORTING_ROUNDS = 2
FLOOR = 0.1
CLIFF_ROWS = 8


def spread(size: int, count: int) -> Array:
    """`count` rising places out of `size`, or all."""
    return np.arange(min(count, size)) * size // min(count, size)


def strongest(matrix: Array, energies: Array, count: int) -> tuple[Array, Array, Array]:
    """Orthonormal rows that nearly span the `count` strongest directions, roughly in order; the matrix in those; and
    the emphasis that each of its rows was given. Bits are saved by the ratio, so rows that fit well count for more.
    """
    signs = np.random.default_rng(0).choice(np.array([-1, 1], matrix.dtype), len(matrix))
    basis = np.zeros((count, matrix.shape[1]), matrix.dtype)
    _fold(matrix, signs, basis)
    orthonormalise(basis)
    scores = product(matrix, basis.T)
    scores *= _emphasis(energies, scores)[:, None].astype(matrix.dtype)
    orthonormalise(basis := np.ascontiguousarray(product(matrix.T, scores).T))
    scores = product(matrix, basis.T)
    emphasis = _emphasis(energies, scores)
    gram = product(scores.T, scores * emphasis[:, None].astype(matrix.dtype))
    turn = np.eye(count, dtype=matrix.dtype)[np.argsort(-np.diag(gram))]
    for _ in range(SORTING_ROUNDS):
        orthonormalise(turn := np.ascontiguousarray(product(turn, gram)))
    return product(turn, basis), product(scores, turn.T), emphasis


def left_over(energies: Array, scores: Array) -> Array:
    """Of each row's sum of squares. It is kept from coming out far below the others', as cancellation may make it."""
    left = np.maximum(energies - squares(scores), 0)
    return np.asarray(left + FLOOR * np.median(left) + 1e-6 * energies + 1e-30)


def _emphasis(energies: Array, scores: Array) -> Array:
    logs = np.log(left_over(energies, scores))
    return np.asarray(np.exp(logs.mean() - logs))


def squares(rows: Array) -> Array:
    """The sum of squares of each row."""
    return _squares(rows) if rows.strides[1] == rows.itemsize else weighted_squares(rows.T, np.ones(rows.shape[1]))


@summing_kernel
def _squares(rows: Array) -> Array:
    totals = np.zeros(len(rows))
    for i in range(len(rows)):
        total = 0.0
        for j in range(rows.shape[1]):
            total += np.float64(rows[i, j]) * rows[i, j]
        totals[i] = total
    return totals


@summing_kernel
def weighted_squares(matrix: Array, weights: Array) -> Array:
    """Of each column."""
    totals = np.zeros(matrix.shape[1])
    for i in range(len(matrix)):
        weight = weights[i]
        for j in range(len(totals)):
            totals[j] += weight * matrix[i, j] * matrix[i, j]
    return totals


def exact_rank(rows: Array, rounding: float) -> int | None:
    """After how many of these float32 rows the others add only a share `rounding` of their length, if so."""
    left = orthonormalise(rows)
    rank = int(np.count_nonzero(left > rounding))
    return rank if rank + CLIFF_ROWS <= len(rows) and np.median(left[-CLIFF_ROWS:]) <= rounding else None


@summing_kernel
def _fold(matrix: Array, signs: Array, out: Array) -> None:
    """Add each row, with its sign, to one of `out`: a random sketch that costs one addition a value."""
    for i in range(len(matrix)):
        target, sign = out[i % len(out)], signs[i]
        for j in range(len(target)):
            target[j] += sign * matrix[i, j]


@summing_kernel
def orthonormalise(rows: Array) -> Array:
    """Gram-Schmidt, in place. Returns the share of each row's length that the earlier rows left."""
    kind, left = rows.dtype.type, np.zeros(len(rows))
    for k in range(len(rows)):
        row, share = rows[k], 1.0
        for attempt in range(4):  # the first only scales; one that cancels much has left errors, and is repeated
            for earlier in range(k if attempt else 0):
                other, overlap = rows[earlier], kind(0)
                for j in range(len(row)):
                    overlap += row[j] * other[j]
                for j in range(len(row)):
                    row[j] -= overlap * other[j]
            length = 0.0
            for j in range(len(row)):
                length += np.float64(row[j]) * row[j]
            length = np.sqrt(length)
            scale = kind(1 / length if length > 1e-30 else 0)
            for j in range(len(row)):
                row[j] *= scale
            share *= length if attempt else 1.0
            if attempt and length > 0.01:
                break
        left[k] = share
    return left
