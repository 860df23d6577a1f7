"""Randomised subspace iteration. Only encoders use it, so its rounding may differ between machines."""

import numpy as np

from gradstore.runtime.gemm import product
from gradstore.runtime.jit import summing_kernel
from gradstore.values.dtypes import Array

SORTING_ROUNDS = 2
FLOOR = 0.1


def top_directions(matrix: Array, energies: Array, count: int) -> tuple[Array, Array, Array]:
    """Approximate the top `count` right singular vectors, given `energies`, the sum of squares of each row.

    Returns an orthonormal basis (as rows, roughly strongest first), the matrix's coordinates in it, and the weight
    given to each row. Bits saved depend on the relative error, so rows that fit well get more weight.
    """
    signs = np.random.default_rng(0).choice(np.array([-1, 1], matrix.dtype), len(matrix))
    basis = np.zeros((count, matrix.shape[1]), matrix.dtype)
    _sketch(matrix, signs, basis)
    orthonormalise(basis)
    scores = product(matrix, basis.T)
    scores *= _row_weights(energies, scores)[:, None].astype(matrix.dtype)
    orthonormalise(basis := np.ascontiguousarray(product(matrix.T, scores).T))
    scores = product(matrix, basis.T)
    weights = _row_weights(energies, scores)
    gram = product(scores.T, scores * weights[:, None].astype(matrix.dtype))
    rotation = np.eye(count, dtype=matrix.dtype)[np.argsort(-np.diag(gram))]
    for _ in range(SORTING_ROUNDS):
        orthonormalise(rotation := np.ascontiguousarray(product(rotation, gram)))
    return product(rotation, basis), product(scores, rotation.T), weights


def unexplained(energies: Array, scores: Array) -> Array:
    """Each row's sum of squares that `scores` do not explain, with a floor to guard against cancellation."""
    remaining = np.maximum(energies - squares(scores), 0)
    return np.asarray(remaining + FLOOR * np.median(remaining) + 1e-6 * energies + 1e-30)


def _row_weights(energies: Array, scores: Array) -> Array:
    logs = np.log(unexplained(energies, scores))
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
    """The sum of squares of each column, with a weight for each row."""
    totals = np.zeros(matrix.shape[1])
    for i in range(len(matrix)):
        weight = weights[i]
        for j in range(len(totals)):
            totals[j] += weight * matrix[i, j] * matrix[i, j]
    return totals


@summing_kernel
def _sketch(matrix: Array, signs: Array, out: Array) -> None:
    """Add each row, times its random sign, to a row of `out`. This sketch costs one addition per value."""
    for i in range(len(matrix)):
        target, sign = out[i % len(out)], signs[i]
        for j in range(len(target)):
            target[j] += sign * matrix[i, j]


@summing_kernel
def orthonormalise(rows: Array) -> Array:
    """Gram-Schmidt, in place. Returns the share of each row's norm that is orthogonal to the earlier rows."""
    kind, remaining = rows.dtype.type, np.zeros(len(rows))
    for k in range(len(rows)):
        row, share = rows[k], 1.0
        for attempt in range(4):  # attempt 0 only normalises; a later one is repeated after heavy cancellation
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
        remaining[k] = share
    return remaining
