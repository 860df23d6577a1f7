"""Detect spikes and collapses in an array of one tensor's norms, oldest first. The norms are positive and finite."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gradstore.values.dtypes import Array

WINDOW = 64
"""The number of earlier norms that make a baseline. It must be a power of two."""
MIN_WINDOW = 5
SPIKE_DEVIATIONS = 5
VANISHING = 1e-4
MIN_INTERVAL = 3

_MAD_TO_DEVIATION = 1.4826
_WINDOWS_AT_ONCE = 1 << 14


def spikes(norms: Array, factor: float, total_spiked: Array) -> Array:
    """Return the baseline at each spike, and NaN elsewhere.

    A spike exceeds `factor` times the running median. It must also lie far outside the running spread of the log
    norms, because a converged network's healthy gradients span several powers of ten. Unless the norm of the whole
    gradient spiked too (`total_spiked`), it must also exceed `factor` times the window's highest norm that was not a
    spike: when a network leaves a plateau, single layers' gradients grow a hundredfold within a few steps.
    """
    logs, threshold = np.log(norms), math.log(factor)
    indices = _candidate_indices(logs - _running_extreme(logs, np.minimum) > threshold)
    medians, deviations = _baselines(logs, indices)
    rise = logs[indices] - medians
    is_high = (rise > threshold) & (rise > SPIKE_DEVIATIONS * deviations)
    baselines = np.full(len(norms), np.nan)
    for index, median in zip(indices[is_high].tolist(), medians[is_high].tolist(), strict=True):
        if total_spiked[index] or logs[index] - logs[max(index - WINDOW, 0) : index].max() > threshold:
            baselines[index], logs[index] = math.exp(median), median
    return baselines


def collapses(norms: Array) -> Array:
    """A mask of the norms that are below `VANISHING` times the running median after a sudden drop."""
    logs, threshold = np.log(norms), math.log(VANISHING)
    indices = _candidate_indices(logs - _running_extreme(logs, np.maximum) < threshold)
    found = np.zeros(len(norms), bool)
    found[indices] = logs[indices] - _baselines(logs, indices)[0] < threshold
    for first, last in list(intervals(found)):
        found[first : last + 1] = logs[first] - logs[first - 1] < threshold / 2
    return found


def fades(norms: Array, others: Array) -> Array:
    """A mask of the norms that are below `VANISHING` times their early level, both absolutely and relative to `others`.

    A running baseline would follow a slow decline and miss it. A decline of all tensors together is just convergence.
    """
    early = slice(0, min(WINDOW, max(len(norms) // 4, 1)))
    level, shares = np.median(norms[early]), norms / others
    return np.asarray((norms < VANISHING * level) & (shares < VANISHING * np.median(shares[early])))


def intervals(flags: Array) -> Iterator[tuple[int, int]]:
    """The first and last index of each run of consecutive true flags."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return zip(edges[::2].tolist(), (edges[1::2] - 1).tolist(), strict=True)


def unlikely_intervals(flags: Array, chance: float) -> Iterator[tuple[int, int]]:
    """The intervals whose probability is below `chance`, given how often flags are set outside the interval.

    An MoE expert that is seldom used must therefore stay idle much longer than a layer that has never been idle.
    """
    count = int(flags.sum())
    for first, last in intervals(flags):
        length = last - first + 1
        rate = (count - length + 1) / (len(flags) - length + 2)
        if length >= MIN_INTERVAL and length * math.log(rate) < math.log(chance):
            yield first, last


def _running_extreme(logs: Array, extreme: Callable[[Array, Array], Array]) -> Array:
    """The running minimum or maximum of each value and its window: a cheap filter before the medians are computed."""
    result = logs.copy()
    for shift in (*(1 << power for power in range(WINDOW.bit_length() - 1)), 1):
        result[shift:] = extreme(result[shift:], result[:-shift])
    return result


def _candidate_indices(candidates: Array) -> Array:
    """The first `MIN_WINDOW` norms have no baseline, so they are never candidates."""
    return np.flatnonzero(candidates[MIN_WINDOW:]) + MIN_WINDOW


def _baselines(logs: Array, indices: Array) -> tuple[Array, Array]:
    """The median of the window before each index, and the window's robust standard deviation."""
    groups = [logs[None, :index] for index in indices[indices < WINDOW]]
    if len(late := indices[indices >= WINDOW] - WINDOW):
        windows = sliding_window_view(logs, WINDOW)
        groups += [windows[late[at : at + _WINDOWS_AT_ONCE]] for at in range(0, len(late), _WINDOWS_AT_ONCE)]
    medians = [_median(group) for group in groups]
    spreads = [_median(abs(group - median[:, None])) for group, median in zip(groups, medians, strict=True)]
    return np.concatenate([[], *medians]), _MAD_TO_DEVIATION * np.concatenate([[], *spreads])


def _median(rows: Array) -> Array:
    ordered, width = np.sort(rows), rows.shape[1]  # several times as fast as np.median, on short rows
    return np.asarray((ordered[:, (width - 1) // 2] + ordered[:, width // 2]) / 2)
