"""Decide whether two leaves differ by more than rounding."""

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np

from gradstore.errors import InvalidInputError
from gradstore.tensorlogic.analysis.sides import Side, load_pairs
from gradstore.tensorlogic.arrays import pieces, widened
from gradstore.values.dtypes import Array

SAMPLE_ROUNDING = 2.0**-23
SUMMARY_ROUNDING = 1e-12


class Tolerance:
    """Values x and y agree if `|x - y| <= atol + rtol * max(|x|, |y|)`. With both zero, their bits must."""

    def __init__(self, rtol: float, atol: float) -> None:
        for name, value in (("rtol", rtol), ("atol", atol)):
            if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
                raise InvalidInputError(f"{name} must be a finite number from 0 up, not {value!r}")
        self._rtol, self._atol = float(rtol), float(atol)
        self.is_exact = not rtol and not atol
        self.unproven: set[str] = set()
        """The tensors that were let pass on their statistics alone."""

    def differing(self, a: Side, b: Side, names: Sequence[str]) -> list[str]:
        """Those of the leaves in `names`, which both sides have, that do not agree."""
        unequal = [name for name in names if a.identity(name) != b.identity(name)]
        if self.is_exact:
            return unequal
        verdicts = {name: self._nodes_differ(a, b, name) for name in unequal}
        doubtful = [name for name in unequal if not verdicts[name] and name in a.tensors]
        proven = {name: self.exceeded(x, y) for name, x, y in load_pairs(a, b, doubtful)}
        verdicts |= proven
        self.unproven.update(name for name in doubtful if name not in proven)
        return [name for name in unequal if verdicts[name]]

    def exceeded(self, a: Array, b: Array, rounding: float = 0.0) -> bool:
        """A value that is not finite agrees only with its like."""
        a, b = a.reshape(-1), b.reshape(-1)
        with np.errstate(all="ignore"):
            for piece in pieces(len(a)):
                x, y = widened(a[piece]), widened(b[piece])
                gap = abs(x - y)
                is_near = np.isfinite(gap) & (gap <= self._atol + (self._rtol + rounding) * np.maximum(abs(x), abs(y)))
                if not (is_near | (x == y) | (np.isnan(x) & np.isnan(y))).all():
                    return True
        return False

    def samples_differ(self, a: bytes, b: bytes) -> bool:
        """For two marks whose digests differ. Only floats have samples, and integers do not round."""
        if self.is_exact or not a or len(a) != len(b):
            return True
        return self.exceeded(np.frombuffer(a, "<f4"), np.frombuffer(b, "<f4"), SAMPLE_ROUNDING)

    def _nodes_differ(self, a: Side, b: Side, name: str) -> bool:
        """Whether the nodes alone prove a difference. Values that agree bound how far their statistics can part."""
        if a.shape(name) != b.shape(name):
            return True
        if name not in a.tensors:
            ours, theirs = a.scalar(name), b.scalar(name)
            can_round = isinstance(ours, float | complex) and isinstance(theirs, float | complex)
            return not can_round or self.exceeded(np.array(ours), np.array(theirs))
        x, y, rtol = a.summary(name), b.summary(name), self._rtol + SUMMARY_ROUNDING
        root = math.sqrt(max(math.prod(a.spec(name).shape) - x.nonfinite, 1))
        allowed = self._atol * root + rtol * math.hypot(x.norm, y.norm)
        return (
            x.nonfinite != y.nonfinite
            or abs(x.max_abs - y.max_abs) > self._atol + rtol * max(x.max_abs, y.max_abs)
            or abs(x.norm - y.norm) > allowed
            or abs(x.mean - y.mean) > allowed / root
        )
