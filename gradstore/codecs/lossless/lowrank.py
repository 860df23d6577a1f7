"""Choose the factors that predict a tensor best for their price, or none.

The matrix is divided by row and column scales, so that what the factors leave is noise of about one size. A number of
a factor is then worth storing just so finely that its rounding adds as much error as one value has.
"""

import math
from dataclasses import dataclass

import numpy as np

from gradstore.codecs.lossless import subspace
from gradstore.codecs.lossless.factor_bits import MAX_NUMBER
from gradstore.codecs.lossless.factors import MAX_RANK, MAX_WEIGHT, Factors, Side, levels_of, scales_of
from gradstore.codecs.lossless.matrix import Matrix
from gradstore.runtime.gemm import multiply, panels
from gradstore.runtime.jit import kernel
from gradstore.values.dtypes import Array

MIN_LINES = 8
FIRST_TRY = 136
SPARE = 8  # directions beyond the rank, which make the others more accurate
SAMPLE_LINES = 4096
STRIP_LINES = 480
RANK_PRICE = 0.004  # bits a value that each component must save, since each takes the same time to decode
_STEP_TRIALS = 2 ** np.arange(-0.5, 2.1, 0.125)
FINE_PRECISION = 20  # with so many mantissa bits, an exact rank is worth float64 and a longer search
MAX_PROBED_RANK, MAX_COARSE_PROBED_RANK = 528, 280
ROUNDING_LEFT = 3  # units in the last place, and
ARITHMETIC_LEFT = 3e-5  # the share of its length, that are left of a row which depends on the others
_GAUSSIAN = 2 * math.pi * math.e


@dataclass(frozen=True)
class _Fit:
    basis: Array
    scores: Array
    """The sample, in the basis."""
    rank: int
    left: float
    """The sum of squares that this rank leaves of a line."""
    step: float
    """How finely to round the scores."""
    wants_more: bool


def exact_rank(matrix: Matrix) -> int | None:
    """Of a gradient whose batch was smaller than its layer. The strong components give no sign of that."""
    is_fine = matrix.precision >= FINE_PRECISION
    count = min(matrix.most_rank, MAX_PROBED_RANK if is_fine else MAX_COARSE_PROBED_RANK)
    if matrix.width < MIN_LINES or not (is_fine or count > FIRST_TRY):
        return None
    chosen, across = subspace.spread(matrix.length, count), subspace.spread(matrix.width, count + count // 4)
    rounding = max(ROUNDING_LEFT * 2.0**-matrix.precision, ARITHMETIC_LEFT)
    return subspace.exact_rank(np.ascontiguousarray(matrix.lines(chosen, np.float32, across)), rounding)


def factorise(matrix: Matrix, exact_rank: int | None) -> Factors | None:
    if matrix.width < MIN_LINES:
        return None
    chosen = subspace.spread(matrix.length, max(SAMPLE_LINES, 2 * matrix.width))
    is_fine = exact_rank is not None and matrix.precision >= FINE_PRECISION
    kind = np.float64 if is_fine else np.float32
    sample, spacings = matrix.lines(chosen, kind), matrix.spacings()
    energies, most = subspace.squares(sample), min(matrix.most_rank + SPARE, matrix.width, MAX_RANK)
    count = max((exact_rank or 0) * 9 // 8 + SPARE, 0 if is_fine else FIRST_TRY)
    while (fit := _fit(matrix, sample, energies, spacings, min(count, most))).wants_more and count < most:
        count *= 2
    if not fit.rank:
        return None
    basis, scores = fit.basis[: fit.rank], fit.scores[:, : fit.rank]
    if len(chosen) < matrix.length:
        scores, energies = _all_scores(matrix, basis)
    levels = list(matrix.levels)
    if not is_fine:  # a line that is predicted better than others deserves finer numbers
        live, scales = levels[matrix.long] > 0, scales_of(levels[matrix.long])
        finer = scales.copy()
        finer[live] *= np.sqrt(subspace.left_over(energies, scores) / fit.left)
        levels[matrix.long] = levels_of(finer)
        scores = scores * (scales[live] / scales_of(levels[matrix.long][live])).astype(kind)[:, None]
    step = fit.step
    while not (factors := _rounded(levels, matrix.long, basis, scores, step)):
        step *= 2**0.25
    return factors


def _all_scores(matrix: Matrix, basis: Array) -> tuple[Array, Array]:
    """Of each long line, with its sum of squares; a strip at a time."""
    scores, energies = np.empty((matrix.length, len(basis)), basis.dtype), np.empty(matrix.length)
    right = panels(basis.T)
    for start in range(0, matrix.length, STRIP_LINES):
        strip = matrix.lines(at := slice(start, start + STRIP_LINES), basis.dtype.type)
        scores[at], energies[at] = multiply(strip, right)[:, : len(basis)], subspace.squares(strip)
    return scores, energies


def _fit(matrix: Matrix, sample: Array, line_energies: Array, spacings: Array, count: int) -> _Fit:
    """Estimates the bits a value at each rank, taking both the factors and what they leave to be Gaussian."""
    basis, scores, emphasis = subspace.strongest(sample, line_energies, count)
    (lines, width), length = sample.shape, matrix.length
    energy, energies = (emphasis * line_energies).sum(), subspace.weighted_squares(scores, emphasis)
    ranks = np.arange(min(count, matrix.most_rank) + 1)
    left = np.maximum(energy - np.append(0, np.cumsum(energies))[ranks], energy * np.finfo(sample.dtype).eps)
    finite = spacings[np.isfinite(spacings)]
    if not len(finite):
        return _Fit(basis, scores, 0, 0.0, 0.0, False)

    def bits(ranks: Array, variances: Array, steps: Array) -> Array:
        """Of one value, with its share of the factors, where the ranks leave those variances."""
        errors = variances * (1 - ranks / lines) * (1 - ranks / width)
        errors = errors + steps**2 / 12 * ranks * (1 / length + 1 / width)
        own = np.log2(1 + _GAUSSIAN * errors[:, None] / finite**2).sum(axis=1) / 2 / len(spacings)
        totals = energies * (length / lines) * _GAUSSIAN / steps[:, None] ** 2
        prices = np.log2(1 + totals / length) / 2 / width + np.log2(1 + totals / width) / 2 / length + RANK_PRICE
        return np.asarray(own + (prices * (np.arange(count) < ranks[:, None])).sum(axis=1))

    # Rounding to the tensor's own type is noise too, though a sum of squares may not resolve it.
    variances = np.maximum(left / ((lines - ranks) * (width - ranks)), np.median(finite) ** 2 / 12)
    by_rank = bits(ranks, variances, np.sqrt(12 * variances))
    rank = int(np.argmin(by_rank))
    steps = np.sqrt(12 * variances[rank]) * _STEP_TRIALS
    step = steps[np.argmin(bits(ranks[[rank]], variances[[rank]], steps))]
    wants_more = rank > count - SPARE // 2 and by_rank[max(rank - 2 * SPARE, 0)] - by_rank[rank] > SPARE * RANK_PRICE
    return _Fit(basis, scores, rank, float(left[rank] / lines), float(step), wants_more)


def _rounded(levels: list[Array], long: int, basis: Array, scores: Array, step: float) -> Factors | None:
    """None if so fine a step makes the integers too large."""
    # A component's share of the product is a power of two times a unit, which goes into the scales of the short side.
    levels, strengths = list(levels), np.sqrt(subspace.weighted_squares(scores, np.ones(len(scores))))
    octaves = round(math.log2(step * step / strengths.max()))
    unit, short = 2.0**octaves, levels[1 - long]
    levels[1 - long] = levels_of(scales_of(short) * unit)
    strengths = np.maximum(strengths, step)
    weights = np.clip(np.rint(np.log2(step * step / unit / strengths)), 0, MAX_WEIGHT)
    units = unit * 2.0**weights
    steps = np.sqrt(units * strengths)
    numbers = [np.empty(shape, np.int32) for shape in (scores.shape[::-1], basis.shape)]
    for values, scales, out in zip((scores, basis.T), (1 / steps, steps / units), numbers, strict=True):
        if not _round(np.ascontiguousarray(values), scales, out):
            return None
    sides = (Side(levels[side], numbers[side ^ long]) for side in range(2))
    factors = Factors(weights.astype(np.int64), *sides)
    return factors if factors.is_exact else None


@kernel
def _round(values: Array, scales: Array, out: Array) -> bool:
    """Scale each column, and make it a row of `out`. False if a number is too large."""
    block, misfits = np.empty((16, len(scales)), np.int32), 0
    for top in range(0, len(values), 16):
        some = values[top : top + 16]
        for i in range(len(some)):
            for k in range(len(scales)):
                number = np.rint(some[i, k] * scales[k])
                fits = abs(number) <= MAX_NUMBER
                block[i, k], misfits = np.int32(number if fits else 0.0), misfits + (not fits)
        for k in range(len(scales)):
            target = out[k, top : top + 16]
            for i in range(len(target)):
                target[i] = block[i, k]
    return not misfits
