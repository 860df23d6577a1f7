"""Search for the low-rank factors that minimise a tensor's encoded size, their own bytes included.

The matrix is first divided by row and column scales, so that the error left by the factors is noise of uniform size.
The factors are then quantised with a step whose rounding adds about as much error as that noise has.
"""

import math
from typing import NamedTuple

import numpy as np

from gradstore.codecs.lossless import subspace
from gradstore.codecs.lossless.factors import MAX_NUMBER, MAX_RANK, MAX_WEIGHT, Factor, Factors, levels_of, scales_of
from gradstore.codecs.lossless.predictor import widen
from gradstore.codecs.lossless.probes import positions
from gradstore.runtime.gemm import multiply, panels
from gradstore.runtime.jit import Constant, constant, kernel, summing_kernel
from gradstore.values.dtypes import Array, DType

MIN_LINES = 8
FIRST_TRY = 136  # the number of directions in the first attempt; it doubles while more would help
SPARE = 8  # extra directions beyond the rank (oversampling), which make the others more accurate
SAMPLE_LINES = 4096
STRIP_LINES = 480
RANK_PRICE = 0.004  # the bits per value that a component must save to be worth its decoding time
_STEP_TRIALS = 2 ** np.arange(-0.5, 2.1, 0.125)
FINE_PRECISION = 20  # from this many mantissa bits, an exactly low rank is worth float64 and a longer search
MAX_PROBED_RANK, MAX_COARSE_PROBED_RANK = 528, 280
# A row counts as linearly dependent if orthogonalising leaves at most this many ulps, or this share of its norm.
DEPENDENT_ULPS, DEPENDENT_SHARE = 3, 3e-5
MIN_DEPENDENT_ROWS = 8
_EXPONENT_BITS = {23: 8, 7: 8, 10: 5}  # by mantissa bits
_GAUSSIAN = 2 * math.pi * math.e


class ScaledMatrix:
    """The non-zero rows and columns (*lines*) of a matrix of words, divided by row and column scales.

    `long` is the axis with more such lines. It has `length` of them, and the other axis has `width`.
    """

    def __init__(self, words: Array, dtype: DType, tensor: Array, precision: int) -> None:
        """`words` is `tensor` itself, or the error of predicting it. `tensor` has `precision` mantissa bits in use."""
        self._words, self._dtype, self._tensor, self.precision = words, dtype, tensor, precision
        rows, columns = _scales(words, constant(dtype.mantissa))
        self.levels = [levels_of(rows), levels_of(columns)]
        self._live = [np.flatnonzero(levels) for levels in self.levels]
        self.long = int(len(self._live[1]) > len(self._live[0]))
        self.length, self.width = len(self._live[self.long]), len(self._live[1 - self.long])

    def lines(self, chosen: Array | slice, kind: type, across: Array | slice = slice(None)) -> Array:
        """The chosen lines of the long axis, as the rows of a float matrix of type `kind`."""
        picks = (across, chosen) if self.long else (chosen, across)
        rows, columns = (live[pick] for live, pick in zip(self._live, picks, strict=True))
        inverses = 1 / scales_of(self.levels[0][rows]), 1 / scales_of(self.levels[1][columns])
        out: Array = np.empty((len(rows), len(columns)), kind)
        _fill(self._words, constant(self._dtype.mantissa), rows, columns, *inverses, out)
        return out.T if self.long else out

    def spacings(self) -> Array:
        """The spacing of floats (one ulp) at sampled elements, in scaled units. It is infinite for zeros."""
        sampled = np.divmod(positions(self.length * self.width, 512), len(self._live[1]))
        rows, columns = (live[at] for live, at in zip(self._live, sampled, strict=True))
        mantissa, words = self._dtype.mantissa, self._tensor[rows, columns].astype(np.int64)
        span = 1 << _EXPONENT_BITS[mantissa]
        powers = np.maximum(words >> mantissa & span - 1, 1) - (span // 2 - 1) - self.precision
        spacings = 2.0**powers / scales_of(self.levels[0][rows]) / scales_of(self.levels[1][columns])
        return np.where(words & (span << mantissa) - 1, spacings, np.inf)

    @property
    def max_rank(self) -> int:
        """Above this rank, the factors would hold more numbers than the matrix."""
        return min(self.length * self.width // max(self.length + self.width, 1), MAX_RANK)


@summing_kernel
def _scales(words: Array, mantissa: Constant) -> tuple[Array, Array]:
    """The root mean square of each row, and of each column after the rows have been normalised."""
    rows, columns, row = np.zeros(words.shape[0]), np.zeros(words.shape[1]), np.empty(words.shape[1])
    for i in range(len(rows)):
        total = 0.0
        for j in range(len(row)):
            value = np.float64(widen(np.uint32(words[i, j]), len(mantissa)))
            row[j] = value * value
            total += value * value
        rows[i], inverse = total / len(row), len(row) / total if total else 0.0
        for j in range(len(row)):
            columns[j] += row[j] * inverse
    return np.sqrt(rows), np.sqrt(columns / max((rows > 0).sum(), 1))


@kernel
def _fill(
    words: Array, mantissa: Constant, rows: Array, columns: Array, row_gain: Array, column_gain: Array, out: Array
) -> None:
    """Set `out[i, j]` to the value at `(rows[i], columns[j])` times `row_gain[i] * column_gain[j]`."""
    is_contiguous, picked = columns[-1] - columns[0] + 1 == len(columns), np.empty(len(columns), words.dtype)
    for i in range(len(rows)):
        line, scale = words[rows[i], columns[0] :], row_gain[i]
        if is_contiguous:
            for j in range(len(picked)):
                picked[j] = line[j]
        else:
            for j in range(len(picked)):
                picked[j] = line[np.uint64(columns[j] - columns[0])]
        for j in range(len(picked)):
            out[i, j] = np.float64(widen(np.uint32(picked[j]), len(mantissa))) * (scale * column_gain[j])


class _Fit(NamedTuple):
    basis: Array
    scores: Array  # the sample's coordinates in the basis
    rank: int
    residual: float  # the mean sum of squares per line that this rank leaves unexplained
    step: float  # the quantisation step for the scores
    wants_more: bool  # whether a larger basis is likely to save more


def exact_rank(matrix: ScaledMatrix) -> int | None:
    """Detect an exactly low rank, as when the batch is smaller than the layer. The top singular values miss that."""
    is_fine = matrix.precision >= FINE_PRECISION
    count = min(matrix.max_rank, MAX_PROBED_RANK if is_fine else MAX_COARSE_PROBED_RANK)
    if matrix.width < MIN_LINES or not (is_fine or count > FIRST_TRY):
        return None
    chosen, across = _spread(matrix.length, count), _spread(matrix.width, count + count // 4)
    rounding = max(DEPENDENT_ULPS * 2.0**-matrix.precision, DEPENDENT_SHARE)
    remaining = subspace.orthonormalise(np.ascontiguousarray(matrix.lines(chosen, np.float32, across)))
    rank = int(np.count_nonzero(remaining > rounding))
    is_low = rank + MIN_DEPENDENT_ROWS <= len(remaining) and np.median(remaining[-MIN_DEPENDENT_ROWS:]) <= rounding
    return rank if is_low else None


def _spread(size: int, count: int) -> Array:
    """Up to `count` evenly spaced indices below `size`."""
    return np.arange(min(count, size)) * size // min(count, size)


def factorise(matrix: ScaledMatrix, exact_rank: int | None) -> Factors | None:
    if matrix.width < MIN_LINES:
        return None
    chosen = _spread(matrix.length, max(SAMPLE_LINES, 2 * matrix.width))
    is_fine = exact_rank is not None and matrix.precision >= FINE_PRECISION
    kind = np.float64 if is_fine else np.float32
    sample, spacings = matrix.lines(chosen, kind), matrix.spacings()
    energies, most = subspace.squares(sample), min(matrix.max_rank + SPARE, matrix.width, MAX_RANK)
    count = max((exact_rank or 0) * 9 // 8 + SPARE, 0 if is_fine else FIRST_TRY)
    while (fit := _fit(matrix, sample, energies, spacings, min(count, most))).wants_more and count < most:
        count *= 2
    if not fit.rank:
        return None
    basis, scores = fit.basis[: fit.rank], fit.scores[:, : fit.rank]
    if len(chosen) < matrix.length:
        scores, energies = _all_scores(matrix, basis)
    levels = list(matrix.levels)
    if not is_fine:  # quantise a line more finely if it is predicted better than the others
        live, scales = levels[matrix.long] > 0, scales_of(levels[matrix.long])
        finer = scales.copy()
        finer[live] *= np.sqrt(subspace.unexplained(energies, scores) / fit.residual)
        levels[matrix.long] = levels_of(finer)
        scores = scores * (scales[live] / scales_of(levels[matrix.long][live])).astype(kind)[:, None]
    step = fit.step
    while not (factors := _quantise(levels, matrix.long, basis, scores, step)):
        step *= 2**0.25
    return factors


def _all_scores(matrix: ScaledMatrix, basis: Array) -> tuple[Array, Array]:
    """The scores and the sum of squares of every line of the long axis, computed in strips to save memory."""
    scores, energies = np.empty((matrix.length, len(basis)), basis.dtype), np.empty(matrix.length)
    right = panels(basis.T)
    for start in range(0, matrix.length, STRIP_LINES):
        strip = matrix.lines(at := slice(start, start + STRIP_LINES), basis.dtype.type)
        scores[at], energies[at] = multiply(strip, right)[:, : len(basis)], subspace.squares(strip)
    return scores, energies


def _fit(matrix: ScaledMatrix, sample: Array, line_energies: Array, spacings: Array, count: int) -> _Fit:
    """Choose the rank and step with the fewest estimated bits, modelling factors and residual as Gaussian."""
    basis, scores, row_weights = subspace.top_directions(sample, line_energies, count)
    (lines, width), length = sample.shape, matrix.length
    energy, energies = (row_weights * line_energies).sum(), subspace.weighted_squares(scores, row_weights)
    ranks = np.arange(min(count, matrix.max_rank) + 1)
    left = np.maximum(energy - np.append(0, np.cumsum(energies))[ranks], energy * np.finfo(sample.dtype).eps)
    finite = spacings[np.isfinite(spacings)]
    if not len(finite):
        return _Fit(basis, scores, 0, 0.0, 0.0, False)

    def bits(ranks: Array, variances: Array, steps: Array) -> Array:
        """The bits per value, factors included, for ranks that leave these residual variances."""
        errors = variances * (1 - ranks / lines) * (1 - ranks / width)
        errors = errors + steps**2 / 12 * ranks * (1 / length + 1 / width)
        own = np.log2(1 + _GAUSSIAN * errors[:, None] / finite**2).sum(axis=1) / 2 / len(spacings)
        totals = energies * (length / lines) * _GAUSSIAN / steps[:, None] ** 2
        prices = np.log2(1 + totals / length) / 2 / width + np.log2(1 + totals / width) / 2 / length + RANK_PRICE
        return np.asarray(own + (prices * (np.arange(count) < ranks[:, None])).sum(axis=1))

    # Rounding to the tensor's dtype is noise too, though it may be too small to show in a sum of squares.
    variances = np.maximum(left / ((lines - ranks) * (width - ranks)), np.median(finite) ** 2 / 12)
    by_rank = bits(ranks, variances, np.sqrt(12 * variances))
    rank = int(np.argmin(by_rank))
    steps = np.sqrt(12 * variances[rank]) * _STEP_TRIALS
    step = steps[np.argmin(bits(ranks[[rank]], variances[[rank]], steps))]
    wants_more = rank > count - SPARE // 2 and by_rank[max(rank - 2 * SPARE, 0)] - by_rank[rank] > SPARE * RANK_PRICE
    return _Fit(basis, scores, rank, float(left[rank] / lines), float(step), wants_more)


def _quantise(levels: list[Array], long: int, basis: Array, scores: Array, step: float) -> Factors | None:
    """Quantise the factors to integers. Returns None if `step` is so fine that they become too large."""
    # A component's weight is a power of two times a common unit, which is folded into the short axis's scales.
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
    sides = (Factor(levels[side], numbers[side ^ long]) for side in range(2))
    factors = Factors(weights.astype(np.int64), *sides)
    return factors if factors.is_exact else None


@kernel
def _round(values: Array, scales: Array, out: Array) -> bool:
    """Scale and round each column of `values` into a row of `out`. Returns False if a number is too large."""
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
