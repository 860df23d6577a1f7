"""Tell a bug from rounding: a third run, which differs from the first by rounding alone, sets each tolerance."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from statistics import median

import ml_dtypes
import numpy as np

from gradstore.analysis.distances import distance
from gradstore.analysis.stored_value import StoredValue, load_all
from gradstore.values.dtypes import Array

THRESHOLD = 5.0
"""A tensor stands out if its error is more than this many times its tolerance."""
WEIGHT_THRESHOLD = 10.0
WINDOW = 8
"""A tensor's tolerance is its largest error in the noise run within this many steps."""
FEW_VALUES = 8
"""The error of n values varies more than that of many, so its tolerance is widened by 1 + FEW_VALUES / n."""
TYPICAL_SHARE = 0.25
"""No relative tolerance is below this share of the median tensor's, since an error may be small by chance."""
MIN_NOISE = 1e-5
"""What a float32 gradient may be off by, even if the noise run happens to round it as the reference does."""
SCALE_WEIGHT = 2
"""Rounding errors point in all directions and a wrong factor in one, so an error along the gradient counts more."""
MAX_NOISE = 0.2
"""Once the typical relative error of the noise run is above this, not even an unrelated gradient would stand out."""

_Digests = Mapping[str, tuple[bytes, bytes]]


class Noise:
    """Feed it the steps in order. The three values of a step are those of the reference, the suspect and the noise."""

    def __init__(self) -> None:
        self._errors = defaultdict[str, deque[float]](lambda: deque(maxlen=WINDOW))
        self._weight_error = 0.0
        self.typical = 0.0
        """The median relative error of the noise run's tensors at the last step."""
        self.unproven: set[str] = set()
        """The tensors of which only the norms could be compared."""
        self.unjudged: dict[str, None] = {}
        """The tensors that differed while the noise run had given no tolerance for them."""
        self.has_judged = False

    def ratios(self, values: Sequence[StoredValue], scales: Sequence[float]) -> dict[str, float]:
        """Each tensor's error in the suspect run, in units of its tolerance. `scales` are the runs' loss scales."""
        a, b, c = values
        shared = [name for name in a.tensors if name in b.tensors]
        ratios = {name: math.inf for name in shared if not _are_alike(a, b, name)}
        finite = [name for name in shared if name not in ratios and not a.summary(name).nonfinite]
        # The noise run may lack a tensor at this step, or have overflowed. Its earlier errors then still apply.
        in_noise = [name for name in finite if name in c.tensors and _are_alike(a, c, name)]
        errors = self._errors_of(values, scales, in_noise)
        errors |= self._errors_of(values[:2], scales[:2], [name for name in finite if name not in errors])
        norms = {name: a.summary(name).norm / scales[0] for name in finite}

        self.typical = median([errors[name][1][1] / norms[name] for name in in_noise if norms[name]] or [self.typical])
        for name, (size, (error, *noise)) in errors.items():
            self._errors[name].extend(noise)
            if self._errors[name]:
                tolerance = max(*self._errors[name], max(TYPICAL_SHARE * self.typical, MIN_NOISE) * norms[name])
                tolerance *= 1 + FEW_VALUES / max(size, 1)
                ratios[name], self.has_judged = error / tolerance if tolerance else math.inf if error else 0.0, True
            elif error:
                self.unjudged[name] = None
        return dict(sorted(ratios.items(), key=lambda item: -item[1]))

    def _errors_of(
        self, values: Sequence[StoredValue], scales: Sequence[float], names: list[str]
    ) -> dict[str, tuple[int, list[float]]]:
        """For each tensor, how many of its values were compared, and its error in each run after the first."""
        errors = {}
        for name in names:  # a difference of norms is a lower bound for an error, and varies like that of one value
            reference, *norms = (each.summary(name).norm / scale for each, scale in zip(values, scales, strict=True))
            errors[name] = 1, [abs(each - reference) for each in norms]
        unequal = [name for name in names if len({str(each.identity(name)) for each in values}) > 1]
        unread = set(unequal)
        for name, arrays in load_all(values, [name for name in unequal if not any(each.loss(name) for each in values)]):
            x, *others = (
                each if scale == 1 else each / np.float64(scale) for each, scale in zip(arrays, scales, strict=True)
            )
            errors[name] = x.size, [_error(x, each) for each in others]
            unread.remove(name)
        self.unproven |= unread
        return errors

    def weights_standing_out(self, digests: Sequence[_Digests], values: Sequence[StoredValue]) -> list[str]:
        """Judge the sampled weights together and by medians, since Adam turns rounding into a few large errors."""
        samples = {
            name: np.array([np.frombuffer(each[name][1], "<f4") for each in digests], float)
            for name in digests[0]
            if all(name in each for each in digests) and len({len(each[name][1]) for each in digests}) == 1
        }
        if not (samples := {name: each for name, each in samples.items() if each.size}):
            return []
        rounding = max(_epsilon(each) for each in values[:2])
        with np.errstate(all="ignore"):
            errors, noise = (_sample_errors(np.hstack(list(samples.values())), run, rounding) for run in (1, 2))
            error = max(self._weight_error, float(np.median(noise)))
            if values[0].tensors:  # or `rounding` is only an upper bound, which must not outlast this step
                self._weight_error = error
            limit = WEIGHT_THRESHOLD * error
            if not np.median(errors) > limit:
                return []
            return [name for name, each in samples.items() if np.median(_sample_errors(each, 1, rounding)) > limit]


def _are_alike(a: StoredValue, b: StoredValue, name: str) -> bool:
    return a.shape(name) == b.shape(name) and bool(a.summary(name).nonfinite) == bool(b.summary(name).nonfinite)


def _error(reference: Array, values: Array) -> float:
    gap = distance(reference, values)
    return max(gap.l2, SCALE_WEIGHT * min(abs(gap.along), gap.l2))  # `along` is rounded, even for equal arrays


def _sample_errors(samples: Array, run: int, rounding: float) -> Array:
    """The noise run's errors are rounded up to the precision of the weights, and the suspect's are rounded down."""
    errors, least = abs(samples[run] - samples[0]), rounding * abs(samples[0])
    return np.asarray(np.maximum(errors, least) if run == 2 else np.maximum(errors - least, 0))


def _epsilon(gradients: StoredValue) -> float:
    """The precision of the weights, which is that of their gradients. Before the first step, it may be bfloat16's."""
    dtypes = {gradients.spec(name).dtype for name in gradients.tensors}
    return max((float(ml_dtypes.finfo(each.numpy).eps) for each in dtypes if each.is_float), default=2.0**-8)
