"""The codecs `topk` and `threshold`, which keep the largest magnitudes exactly and drop the rest."""

from dataclasses import dataclass

import numpy as np

from gradstore.codecs import options
from gradstore.codecs.lossy.base import Hints, LossyCodec, Parts, Shape, Sparse, part, share_of
from gradstore.values.dtypes import Array

SAMPLE_STRIDE = 61


class _Largest(LossyCodec):
    """Parts: the rising flat `indices`, and the `values` there."""

    contractive = True

    @staticmethod
    def decompress(parts: Parts, shape: Shape) -> Sparse:
        indices = part(parts, "indices", "i", (None,))
        return Sparse(indices, part(parts, "values", "f", indices.shape))


@dataclass(frozen=True, kw_only=True)
class TopK(_Largest):
    """Keeps `k` values of each tensor, or the share `ratio`. Of equal magnitudes, the lower index wins."""

    ratio: float | None = None
    k: int | None = None

    id = "topk"

    def __post_init__(self) -> None:
        if options.one_of(self, "ratio", "k") == "k":
            options.integer(self, "k", 1)
        else:
            options.positive(self, "ratio", most=1)

    def compress(self, values: Array, hints: Hints) -> Parts:
        flat = values.reshape(-1)
        k = min(self.k or share_of(len(flat), self.ratio or 1), len(flat))
        indices = _contenders(flat, k)
        magnitudes = np.abs(flat[indices])
        least = np.partition(magnitudes, -k)[-k]
        keep = magnitudes > least
        keep[np.flatnonzero(magnitudes == least)[: k - np.count_nonzero(keep)]] = True
        return {"indices": indices[keep], "values": flat[indices[keep]]}


def _contenders(flat: Array, k: int) -> Array:
    """Indices that include the k largest. A sample sets a bar that a few more than k values are likely to pass."""
    sample, expected = np.abs(flat[::SAMPLE_STRIDE]), k / SAMPLE_STRIDE
    rank = int(expected + 4 * expected**0.5 + 4)
    if rank < len(sample) and len(indices := _at_least(flat, np.partition(sample, -rank)[-rank])) >= k:
        return indices
    return np.arange(len(flat))


def _at_least(flat: Array, magnitude: float) -> Array:
    return np.flatnonzero((flat >= magnitude) | (flat <= -magnitude))


@dataclass(frozen=True, kw_only=True)
class Threshold(_Largest):
    """Keeps the values whose magnitude is at or above `value`."""

    value: float

    id = "threshold"

    def __post_init__(self) -> None:
        options.positive(self, "value", zero=True)

    def compress(self, values: Array, hints: Hints) -> Parts:
        indices = _at_least(flat := values.reshape(-1), self.value)
        return {"indices": indices, "values": flat[indices]}
