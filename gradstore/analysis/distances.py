"""How far apart two arrays of one shape are."""

import math
from typing import NamedTuple

import numpy as np

from gradstore.codecs.lossy.floats import relative
from gradstore.runtime.floats import ieee_floats
from gradstore.tensorlogic.arrays import pieces, widened
from gradstore.values.dtypes import Array


class Distance(NamedTuple):
    """The floats cover the places where both arrays are finite."""

    differing: int
    first_index: tuple[int, ...] | None
    nonfinite: int
    """The places that differ and are not finite in both."""
    max_abs: float
    l2: float
    relative_l2: float
    cosine: float | None


def distance(a: Array, b: Array) -> Distance:
    """Values of one dtype differ when their bits do, so that -0.0 is not 0.0 and a NaN equals only its own kind."""
    flat_a, flat_b = a.reshape(-1), b.reshape(-1)
    differing, nonfinite, first, largest = 0, 0, None, 0.0
    norms_a, norms_b, gaps, cosines = [], [], [], []
    with ieee_floats(), np.errstate(all="ignore"):
        for piece in pieces(a.size):
            x, y = widened(flat_a[piece]), widened(flat_b[piece])
            differs = _bits_differ(flat_a[piece], flat_b[piece]) if a.dtype == b.dtype else _values_differ(x, y)
            if first is None and differs.any():
                first = tuple(map(int, np.unravel_index(piece.start + int(differs.argmax()), a.shape)))
            differing += int(differs.sum())
            gap = _gap(flat_a[piece], flat_b[piece], x, y)
            if not (finite := np.isfinite(x) & np.isfinite(y)).all():
                nonfinite += int((differs & ~finite).sum())
                x, y, gap = x[finite], y[finite], gap[finite]
            largest = max(largest, float(gap.max(initial=0)))
            norms_a.append(norm(x))
            norms_b.append(norm(y))
            gaps.append(norm(gap))
            cosines.append(float(np.vdot(x / norms_a[-1], y / norms_b[-1]).real) if norms_a[-1] and norms_b[-1] else 0)
    norm_a, norm_b, l2 = math.hypot(*norms_a), math.hypot(*norms_b), math.hypot(*gaps)
    cosine = None
    if norm_a and norm_b:
        parts = zip(cosines, norms_a, norms_b, strict=True)
        cosine = max(min(sum(each * (x / norm_a) * (y / norm_b) for each, x, y in parts), 1.0), -1.0)
    return Distance(differing, first, nonfinite, largest, l2, relative(l2, norm_a), cosine)


def norm(wide: Array) -> float:
    """The L2 norm of a flat array. Only one whose squares would overflow or vanish pays for being scaled."""
    with np.errstate(all="ignore"):
        if 1e-140 < (plain := math.sqrt(np.vdot(wide, wide).real)) < 1e140:
            return plain
        largest = float(np.abs(wide).max(initial=0))
        return largest * float(np.linalg.norm(wide / largest)) if 0 < largest < math.inf else largest


def _bits_differ(a: Array, b: Array) -> Array:
    size = min(a.itemsize, 8)
    return np.asarray((a.view(f"u{size}") != b.view(f"u{size}")).reshape(len(a), -1).any(axis=1))


def _values_differ(x: Array, y: Array) -> Array:
    return np.asarray((x != y) & ~(np.isnan(x) & np.isnan(y)))


def _gap(a: Array, b: Array, wide_a: Array, wide_b: Array) -> Array:
    """The magnitude of the difference, which for 64-bit integers and long floats a double would round away."""
    if a.dtype == b.dtype and a.dtype.kind in "iu" and a.itemsize == 8:
        return np.asarray(np.maximum(a, b).view(np.uint64) - np.minimum(a, b).view(np.uint64), np.float64)
    return np.asarray(np.abs(a - b if a.dtype == b.dtype == np.longdouble else wide_a - wide_b), np.float64)
