"""Measure how far apart two tensors are, and decide whether they agree within a tolerance."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradstore.analysis.arguments import check_number
from gradstore.analysis.stored_value import StoredValue, load_all
from gradstore.codecs.lossy.floats import relative
from gradstore.runtime.floats import ieee_floats
from gradstore.tensorlogic.arrays import pieces, widened
from gradstore.values.dtypes import Array

# The relative rounding errors of stored numbers: the sampled weights, a summary's statistics, and a codec's error.
SAMPLE_ROUNDING, SUMMARY_ROUNDING, ERROR_ROUNDING = 2.0**-23, 1e-11, 1e-6


class Distance(NamedTuple):
    """The measures of `Difference`. The float fields cover only the indices at which both arrays are finite."""

    differing: int
    first_index: tuple[int, ...] | None
    nonfinite: int
    max_abs: float
    l2: float
    relative_l2: float
    cosine: float | None
    along: float
    """The length of the difference in the direction of the first array."""


def distance(a: Array, b: Array) -> Distance:
    """Compare arrays of one shape. Equal dtypes are compared by their bits, so -0.0 and NaN payloads count."""
    flat_a, flat_b = a.reshape(-1), b.reshape(-1)
    differing, nonfinite, first_index, max_abs = 0, 0, None, 0.0
    norms_a, norms_b, gap_norms, cosines = [], [], [], []
    with ieee_floats(), np.errstate(all="ignore"):
        for piece in pieces(a.size):
            x, y = widened(flat_a[piece]), widened(flat_b[piece])
            differs = _bits_differ(flat_a[piece], flat_b[piece]) if a.dtype == b.dtype else _values_differ(x, y)
            if first_index is None and differs.any():
                first_index = tuple(map(int, np.unravel_index(piece.start + int(differs.argmax()), a.shape)))
            differing += int(differs.sum())
            gap = _abs_difference(flat_a[piece], flat_b[piece], x, y)
            if not (finite := np.isfinite(x) & np.isfinite(y)).all():
                nonfinite += int((differs & ~finite).sum())
                x, y, gap = x[finite], y[finite], gap[finite]
            max_abs = max(max_abs, float(gap.max(initial=0)))
            norms_a.append(l2_norm(x))
            norms_b.append(l2_norm(y))
            gap_norms.append(l2_norm(gap))
            cosines.append(float(np.vdot(x / norms_a[-1], y / norms_b[-1]).real) if norms_a[-1] and norms_b[-1] else 0)
    norm_a, norm_b, l2 = math.hypot(*norms_a), math.hypot(*norms_b), math.hypot(*gap_norms)
    cosine = None
    if norm_a and norm_b:
        parts = zip(cosines, norms_a, norms_b, strict=True)
        cosine = max(min(sum(each * (x / norm_a) * (y / norm_b) for each, x, y in parts), 1.0), -1.0)
    along = norm_b * (cosine or 0.0) - norm_a
    return Distance(differing, first_index, nonfinite, max_abs, l2, relative(l2, norm_a), cosine, along)


def l2_norm(flat: Array) -> float:
    """The norm of a flat float64 or complex128 array. It is rescaled only if its squares overflow or underflow."""
    with np.errstate(all="ignore"):
        if 1e-140 < (norm := math.sqrt(np.vdot(flat, flat).real)) < 1e140:
            return norm
        largest = float(np.abs(flat).max(initial=0))
        return largest * float(np.linalg.norm(flat / largest)) if 0 < largest < math.inf else largest


def _bits_differ(a: Array, b: Array) -> Array:
    size = min(a.itemsize, 8)
    return np.asarray((a.view(f"u{size}") != b.view(f"u{size}")).reshape(len(a), -1).any(axis=1))


def _values_differ(x: Array, y: Array) -> Array:
    return np.asarray((x != y) & ~(np.isnan(x) & np.isnan(y)))


def _abs_difference(a: Array, b: Array, wide_a: Array, wide_b: Array) -> Array:
    """64-bit integers and long doubles are subtracted in their own type, since float64 would lose small differences."""
    if a.dtype == b.dtype and a.dtype.kind in "iu" and a.itemsize == 8:
        return np.asarray(np.maximum(a, b).view(np.uint64) - np.minimum(a, b).view(np.uint64), np.float64)
    return np.asarray(np.abs(a - b if a.dtype == b.dtype == np.longdouble else wide_a - wide_b), np.float64)


class Tolerance:
    """Values x and y agree if `|x - y| <= atol + rtol * max(|x|, |y|)`. With both at zero, the bits must be equal."""

    def __init__(self, rtol: float, atol: float) -> None:
        self._rtol, self._atol = check_number("rtol", rtol, "from 0 up", 0), check_number("atol", atol, "from 0 up", 0)
        self.is_exact = not rtol and not atol
        self.unproven: set[str] = set()
        """The tensors that passed without an exact payload, judged only by their statistics or their lossy values."""

    def differing(self, a: StoredValue, b: StoredValue, names: Sequence[str]) -> list[str]:
        """The leaves among `names` that do not agree. Both values must have every name."""
        unequal = [name for name in names if a.identity(name) != b.identity(name)]
        if self.is_exact:
            return unequal
        differs = {name: self._summaries_differ(a, b, name) for name in unequal}
        undecided = [name for name in unequal if not differs[name] and name in a.tensors]
        unproven = set(undecided)
        for name, (x, y) in load_all((a, b), undecided):
            if losses := [(loss, value.summary(name)) for value in (a, b) if (loss := value.loss(name))]:
                gap = distance(x, y)  # minus the codecs' errors, this is a lower bound for the original tensors
                l2 = gap.l2 - (1 + ERROR_ROUNDING) * sum(loss.error * summary.norm for loss, summary in losses)
                max_abs = gap.max_abs - (1 + ERROR_ROUNDING) * sum(loss.max_error for loss, _ in losses)
                differs[name] = self._gap_too_large(a, b, name, l2, max_abs)
            else:
                differs[name] = self._arrays_differ(x, y)
                unproven.remove(name)
        self.unproven.update(name for name in unproven if not differs[name])
        return [name for name in unequal if differs[name]]

    def samples_differ(self, a: bytes, b: bytes) -> bool:
        """Compare the sampled values of weights whose digests differ. Integers have no samples, and never round."""
        if self.is_exact or not a or len(a) != len(b):
            return True
        return self._arrays_differ(np.frombuffer(a, "<f4"), np.frombuffer(b, "<f4"), SAMPLE_ROUNDING)

    def _arrays_differ(self, a: Array, b: Array, extra_rtol: float = 0.0) -> bool:
        """NaN agrees only with NaN, and an infinity only with the same infinity."""
        a, b, rtol = a.reshape(-1), b.reshape(-1), self._rtol + extra_rtol
        with ieee_floats(), np.errstate(all="ignore"):
            for piece in pieces(len(a)):
                x, y = widened(a[piece]), widened(b[piece])
                gap = abs(x - y)
                is_close = np.isfinite(gap) & (gap <= self._atol + rtol * np.maximum(abs(x), abs(y)))
                if (~is_close & _values_differ(x, y)).any():
                    return True
        return False

    def _summaries_differ(self, a: StoredValue, b: StoredValue, name: str) -> bool:
        """Whether the shapes, scalars or statistics prove a difference, without decoding."""
        if a.shape(name) != b.shape(name):
            return True
        if name not in a.tensors:
            scalars = a.scalar(name), b.scalar(name)
            can_round = all(isinstance(each, float | complex) for each in scalars)
            return not can_round or self._arrays_differ(np.array(scalars[0]), np.array(scalars[1]))
        x, y = a.summary(name), b.summary(name)
        l2 = max(abs(x.norm - y.norm), abs(x.mean - y.mean) * _sqrt_finite_count(a, name))
        return x.nonfinite != y.nonfinite or self._gap_too_large(a, b, name, l2, abs(x.max_abs - y.max_abs))

    def _gap_too_large(self, a: StoredValue, b: StoredValue, name: str, l2: float, max_abs: float) -> bool:
        """Whether two tensors must disagree, given lower bounds on the L2 norm and the maximum of their difference."""
        x, y, rtol = a.summary(name), b.summary(name), self._rtol + SUMMARY_ROUNDING
        allowed_l2 = self._atol * _sqrt_finite_count(a, name) + rtol * math.hypot(x.norm, y.norm)
        return l2 > allowed_l2 or max_abs > self._atol + rtol * max(x.max_abs, y.max_abs)


def _sqrt_finite_count(value: StoredValue, name: str) -> float:
    return math.sqrt(max(math.prod(value.spec(name).shape) - value.summary(name).nonfinite, 0))
