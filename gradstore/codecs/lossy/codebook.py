from dataclasses import dataclass
from typing import Annotated

import numpy as np

from gradstore.codecs.base import IntRange
from gradstore.codecs.lossy.base import Hints, LossyCodec, Parts, Shape, part
from gradstore.codecs.lossy.floats import largest, unit_of
from gradstore.runtime.deferred import deferred_kernel
from gradstore.values.dtypes import Array

MAX_ROUNDS = 200
KNOTS_PER_BIN = 16


@dataclass(frozen=True, kw_only=True)
class Codebook(LossyCodec):
    """Replaces each value by the nearest of at most `bins` centres, fitted by k-means (Lloyd's algorithm).

    Example: `"codebook:bins=16"`. Parts: the sorted `centres`, and `codes`, which index them.
    """

    bins: Annotated[int, IntRange(2, 1 << 16)] = 16

    id = "codebook"
    contractive = _ignores_positions = True

    def compress(self, values: Array, hints: Hints) -> Parts:
        ordered = np.sort(values, axis=None)
        is_new = np.append(True, ordered[1:] != ordered[:-1])
        if np.count_nonzero(is_new) <= self.bins:
            centres = ordered[is_new]
            codes = np.searchsorted(centres, values)
        else:
            unit = unit_of(largest(ordered[[0, -1]]))
            centres = (_fit(ordered / np.float64(unit), self.bins) * unit).astype(values.dtype)
            codes = np.searchsorted(centres[:-1] / np.float64(2) + centres[1:] / np.float64(2), values)
        return {"codes": codes.astype(np.min_scalar_type(self.bins - 1)), "centres": centres}

    @staticmethod
    def decompress(parts: Parts, shape: Shape) -> Array:
        return part(parts, "centres", "f", (None,)).take(part(parts, "codes", "u", shape))


def _fit(ordered: Array, bins: int) -> Array:
    """Run k-means from two starts. One is equal-width bins, so the result is never worse than those."""
    middle = ordered[len(ordered) // 2]
    ordered = ordered - middle
    totals, shares = np.append(0, np.cumsum(ordered)), (np.arange(bins) + 0.5) / bins
    equal_width = ordered[0] + shares * (ordered[-1] - ordered[0])
    # The other start: with many bins, the optimal density of centres is the cube root of the values' density.
    knots = ordered[np.linspace(0, len(ordered) - 1, min(KNOTS_PER_BIN * bins, len(ordered))).astype(np.intp)]
    mass = np.append(0, np.cumsum(np.diff(knots) ** (2 / 3)))
    fits = [_lloyd(ordered, totals, start) for start in (equal_width, np.interp(shares * mass[-1], mass, knots))]
    return np.asarray(max(fits, key=lambda fit: fit[0])[1] + middle)


@deferred_kernel
def _lloyd(ordered: Array, totals: Array, centres: Array) -> tuple[float, Array]:
    """Return the sum of squares that the fitted centres explain, and the centres whose bins are not empty."""
    counts, explained = np.zeros(len(centres), np.int64), 0.0
    for _ in range(MAX_ROUNDS):
        borders, start, explained, before = (centres[:-1] + centres[1:]) / 2, 0, 0.0, explained
        for at in range(len(centres)):
            end = np.searchsorted(ordered, borders[at]) if at < len(borders) else len(ordered)
            counts[at] = end - start
            if end > start:
                centres[at] = (totals[end] - totals[start]) / (end - start)
            start, explained = end, explained + counts[at] * centres[at] ** 2
        if explained == before:
            break
    return explained, centres[counts > 0]
