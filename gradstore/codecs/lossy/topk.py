"""The codecs `topk` and `threshold`, which keep the largest magnitudes exactly and drop the rest."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from gradstore.codecs.base import FloatRange, IntRange
from gradstore.codecs.lossy.base import Hints, LossyCodec, Parts, Shape, Sparse, part, share_of
from gradstore.codecs.lossy.pieces import in_pieces
from gradstore.values.dtypes import Array

SAMPLE_STRIDE = 61


class _Largest(LossyCodec):
    contractive = True

    @staticmethod
    def decompress(parts: Parts, shape: Shape) -> Sparse:
        indices = part(parts, "indices", "i", (None,))
        return Sparse(indices, part(parts, "values", "f", indices.shape))


@dataclass(frozen=True, kw_only=True)
class TopK(_Largest):
    """Keeps the `k` largest magnitudes of each tensor, or the share `ratio`. Ties go to the lower index.

    Example: `"topk:ratio=0.01"`. Parts: the increasing flat `indices`, and the `values` at them.
    """

    ratio: Annotated[float | None, FloatRange(1)] = None
    k: Annotated[int | None, IntRange(1)] = None

    id = "topk"

    def __post_init__(self) -> None:
        self._require_either("ratio", "k")
        super().__post_init__()

    def compress(self, values: Array, hints: Hints) -> Parts:
        flat = values.reshape(-1)
        k = min(self.k or share_of(len(flat), self.ratio or 1), len(flat))
        indices = _candidates(flat, k)
        magnitudes = np.abs(flat[indices])
        least = np.partition(magnitudes, -k)[-k]
        keep = magnitudes > least
        keep[np.flatnonzero(magnitudes == least)[: k - np.count_nonzero(keep)]] = True
        return {"indices": indices[keep], "values": flat[indices[keep]]}


def _candidates(flat: Array, k: int) -> Array:
    """A superset of the top k indices. A sample gives a threshold that slightly more than k values should pass."""
    sample, expected = np.abs(flat[::SAMPLE_STRIDE]), k / SAMPLE_STRIDE
    rank = int(expected + 4 * expected**0.5 + 4)
    if rank < len(sample) and len(indices := _at_least(flat, np.partition(sample, -rank)[-rank])) >= k:
        return indices
    return np.arange(len(flat))


def _at_least(flat: Array, magnitude: float) -> Array:
    def search(piece: slice) -> Array:
        indices = np.flatnonzero((flat[piece] >= magnitude) | (flat[piece] <= -magnitude))
        indices += piece.start
        return indices

    return np.concatenate(in_pieces(search, len(flat)))


@dataclass(frozen=True, kw_only=True)
class Threshold(_Largest):
    """Keeps the values whose magnitude is at least `value`. Example: `"threshold:value=0.02"`. Parts: as for `TopK`."""

    value: Annotated[float, FloatRange(allow_zero=True)]

    id = "threshold"

    def compress(self, values: Array, hints: Hints) -> Parts:
        indices = _at_least(flat := values.reshape(-1), self.value)
        return {"indices": indices, "values": flat[indices]}
