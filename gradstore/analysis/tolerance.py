"""Decide whether two leaves differ by more than rounding."""

import math
from collections.abc import Sequence

import numpy as np

from gradstore.analysis.distances import distance
from gradstore.analysis.options import number
from gradstore.analysis.sides import Side, load_pairs
from gradstore.runtime.floats import ieee_floats
from gradstore.tensorlogic.arrays import pieces, widened
from gradstore.values.dtypes import Array

SAMPLE_ROUNDING = 2.0**-23
SUMMARY_ROUNDING = 1e-11
ERROR_ROUNDING = 1e-6


class Tolerance:
    """Values x and y agree if `|x - y| <= atol + rtol * max(|x|, |y|)`. With both zero, their bits must."""

    def __init__(self, rtol: float, atol: float) -> None:
        self._rtol, self._atol = number("rtol", rtol, "from 0 up", 0), number("atol", atol, "from 0 up", 0)
        self.is_exact = not rtol and not atol
        self.unproven: set[str] = set()
        """The tensors that were let pass on their statistics, or through a codec's error."""

    def differing(self, a: Side, b: Side, names: Sequence[str]) -> list[str]:
        """Those of the leaves in `names`, which both sides have, that do not agree."""
        unequal = [name for name in names if a.identity(name) != b.identity(name)]
        if self.is_exact:
            return unequal
        verdicts = {name: self._nodes_differ(a, b, name) for name in unequal}
        doubtful = [name for name in unequal if not verdicts[name] and name in a.tensors]
        unproven = set(doubtful)
        for name, x, y in load_pairs(a, b, doubtful):
            if losses := [(loss, side.summary(name)) for side in (a, b) if (loss := side.loss(name))]:
                gap = distance(x, y)  # what was put is at least as far apart as this, less the codecs' errors
                verdicts[name] = self._bounds_exceeded(
                    a,
                    b,
                    name,
                    gap.l2 - (1 + ERROR_ROUNDING) * sum(loss.error * summary.norm for loss, summary in losses),
                    gap.max_abs - (1 + ERROR_ROUNDING) * sum(loss.max_error for loss, _ in losses),
                )
            else:
                verdicts[name] = self.exceeded(x, y)
                unproven.remove(name)
        self.unproven.update(name for name in unproven if not verdicts[name])
        return [name for name in unequal if verdicts[name]]

    def exceeded(self, a: Array, b: Array, rounding: float = 0.0) -> bool:
        """A value that is not finite agrees only with its like."""
        a, b = a.reshape(-1), b.reshape(-1)
        with ieee_floats(), np.errstate(all="ignore"):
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
        x, y = a.summary(name), b.summary(name)
        l2 = max(abs(x.norm - y.norm), abs(x.mean - y.mean) * _root(a, name))
        return x.nonfinite != y.nonfinite or self._bounds_exceeded(a, b, name, l2, abs(x.max_abs - y.max_abs))

    def _bounds_exceeded(self, a: Side, b: Side, name: str, l2: float, largest: float) -> bool:
        """Whether tensors cannot agree if their difference has at least that norm, and that largest value."""
        x, y, rtol = a.summary(name), b.summary(name), self._rtol + SUMMARY_ROUNDING
        most_l2 = self._atol * _root(a, name) + rtol * math.hypot(x.norm, y.norm)
        return l2 > most_l2 or largest > self._atol + rtol * max(x.max_abs, y.max_abs)


def _root(side: Side, name: str) -> float:
    """The square root of the number of finite values."""
    return math.sqrt(max(math.prod(side.spec(name).shape) - side.summary(name).nonfinite, 0))
