"""Detectors over one tensor's norms, oldest first. They know no store."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gradstore.values.dtypes import Array

WINDOW = 64
"""How many earlier norms make a baseline; a power of two."""
MIN_WINDOW = 5
SPIKE_DEVIATIONS = 5
VANISHING = 1e-4
MIN_STRETCH = 3

_MAD_TO_DEVIATION = 1.4826
_WINDOWS_AT_ONCE = 1 << 14


def spikes(norms: Array, factor: float, is_general: Array) -> Array:
    """The baseline at each norm that is a spike, and NaN elsewhere. The norms are positive and finite.

    A spike is `factor` times the running median, and also far outside the running spread of the logarithms,
    since a converged network's healthy gradients range over several powers of ten. Where `is_general` does not
    say that the whole gradient spiked, it is also `factor` times the window's highest norm that was no spike:
    when a network leaves a plateau, single layers' gradients grow a hundredfold within a few steps.
    """
    logs, least = np.log(norms), math.log(factor)
    places = _judged(logs - _running(logs, np.minimum) > least)
    medians, deviations = _baselines(logs, places)
    rise = logs[places] - medians
    is_high = (rise > least) & (rise > SPIKE_DEVIATIONS * deviations)
    baselines = np.full(len(norms), np.nan)
    for place, median in zip(places[is_high].tolist(), medians[is_high].tolist(), strict=True):
        if is_general[place] or logs[place] - logs[max(place - WINDOW, 0) : place].max() > least:
            baselines[place], logs[place] = math.exp(median), median
    return baselines


def collapses(norms: Array) -> Array:
    """Whether each norm is a vanishing part of the running median, since a sudden drop. All are positive and finite."""
    logs, most = np.log(norms), math.log(VANISHING)
    places = _judged(logs - _running(logs, np.maximum) < most)
    found = np.zeros(len(norms), bool)
    found[places] = logs[places] - _baselines(logs, places)[0] < most
    for first, last in list(stretches(found)):
        found[first : last + 1] = logs[first] - logs[first - 1] < most / 2
    return found


def fades(norms: Array, others: Array) -> Array:
    """Whether each norm has sunk to a vanishing part of its early level, while `others` have not sunk with it.

    A running baseline would follow a slow decline; and when all tensors decline together, the run converges.
    """
    early = slice(0, min(WINDOW, max(len(norms) // 4, 1)))
    level, shares = np.median(norms[early]), norms / others
    return np.asarray((norms < VANISHING * level) & (shares < VANISHING * np.median(shares[early])))


def stretches(flags: Array) -> Iterator[tuple[int, int]]:
    """The first and the last place of each unbroken stretch of true flags."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return zip(edges[::2].tolist(), (edges[1::2] - 1).tolist(), strict=True)


def unlikely_stretches(flags: Array, chance: float) -> Iterator[tuple[int, int]]:
    """The stretches that would arise with less than `chance`, if flags were set as often as they are elsewhere.

    So an expert that is seldom routed to must stay idle far longer than a layer that has never been idle.
    """
    count = int(flags.sum())
    for first, last in stretches(flags):
        length = last - first + 1
        rate = (count - length + 1) / (len(flags) - length + 2)
        if length >= MIN_STRETCH and length * math.log(rate) < math.log(chance):
            yield first, last


def _running(logs: Array, extreme: Callable[[Array, Array], Array]) -> Array:
    """The extreme of each value and those of its window. It is cheap, and rules out most places."""
    result = logs.copy()
    for shift in (*(1 << power for power in range(WINDOW.bit_length() - 1)), 1):
        result[shift:] = extreme(result[shift:], result[:-shift])
    return result


def _judged(candidates: Array) -> Array:
    return np.flatnonzero(candidates[MIN_WINDOW:]) + MIN_WINDOW


def _baselines(logs: Array, places: Array) -> tuple[Array, Array]:
    """The median of the window before each place, and its robust standard deviation."""
    groups = [logs[None, :place] for place in places[places < WINDOW]]
    if len(late := places[places >= WINDOW] - WINDOW):
        windows = sliding_window_view(logs, WINDOW)
        groups += [windows[late[at : at + _WINDOWS_AT_ONCE]] for at in range(0, len(late), _WINDOWS_AT_ONCE)]
    medians = [_median(group) for group in groups]
    spreads = [_median(abs(group - median[:, None])) for group, median in zip(groups, medians, strict=True)]
    return np.concatenate([[], *medians]), _MAD_TO_DEVIATION * np.concatenate([[], *spreads])


def _median(rows: Array) -> Array:
    ordered, width = np.sort(rows), rows.shape[1]  # several times as fast as np.median, on short rows
    return np.asarray((ordered[:, (width - 1) // 2] + ordered[:, width // 2]) / 2)
