"""Tell the overflows that a GradScaler provokes on purpose from those that mean trouble."""

import math

import numpy as np

from gradstore.analysis.series import Series
from gradstore.analysis.signals import stretches
from gradstore.runs.attachments import LOSS_SCALE
from gradstore.values.dtypes import Array

MARGIN = 4


def provoked(series: Series, skipped: Array) -> Array:
    """Which of the skipped steps belong to a healthy run.

    A scaler starts too high, and keeps trying higher scales. Once that has shown it the highest that works, it stays
    so near the limit that a large batch overflows. Further below the limit, or with a non-finite loss, it is a fault.
    """
    result = np.zeros(len(skipped), bool)
    if not skipped.any():
        return result
    scales = series.numbers(LOSS_SCALE)
    applied = np.flatnonzero(~skipped & ~np.isnan(scales))
    settled, limit = scales[applied[0]] if len(applied) else math.inf, math.inf
    for first, last in stretches(skipped):
        result[first : last + 1] = scales[first : last + 1] > min(settled, limit / MARGIN)
        if (following := np.searchsorted(applied, last)) < len(applied):
            limit = scales[applied[following]] if scales[first] > settled else limit
            settled = scales[applied[following]]
    losses = (meta.get("loss") for meta in series.metas)
    return np.where([isinstance(loss, float) and not math.isfinite(loss) for loss in losses], False, result)
