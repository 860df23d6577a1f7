"""Fit a long run onto a screen by keeping extremes, never by averaging or skipping: no spike is lost."""

import numpy as np

from gradstore.values.dtypes import Array

NOTABLE_RISE = 0.5
"""In powers of ten."""


def edges_of(length: int, most: int) -> Array:
    """The bounds of at most `most` buckets of like length."""
    return np.linspace(0, length, min(length, most) + 1).round().astype(np.intp)


def line_points(values: Array, buckets: int) -> Array:
    """The places to draw: both ends, and each bucket's least and greatest finite value."""
    finite = np.flatnonzero(np.isfinite(values))
    if len(finite) <= 2 * buckets:
        return finite
    parts = np.split(finite, edges_of(len(finite), buckets)[1:-1])
    extremes = [part[pick(values[part])] for part in parts for pick in (np.argmin, np.argmax)]
    return np.unique([finite[0], *extremes, finite[-1]])


def telling_places(levels: Array, edges: Array) -> Array:
    """For each row and each bucket of columns, the column to show: its peak or, if that is tame, a deeper dip."""
    places = np.empty((len(levels), len(edges) - 1), np.intp)
    for bucket, start in enumerate(edges[:-1]):
        part = levels[:, start : edges[bucket + 1]]
        high, low = np.where(np.isnan(part), -np.inf, part), np.where(np.isnan(part), np.inf, part)
        peak, dip = high.max(axis=1), low.min(axis=1)
        is_dip = (peak < NOTABLE_RISE) & (-dip > np.maximum(peak, NOTABLE_RISE))
        places[:, bucket] = start + np.where(is_dip, low.argmin(axis=1), high.argmax(axis=1))
    return places
