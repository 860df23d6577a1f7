"""The codec `randomk`."""

import math
from dataclasses import dataclass

import numpy as np

from gradstore.codecs import options
from gradstore.codecs.lossy.base import Hints, LossyCodec, Parts, Shape, Sparse, part, share_of
from gradstore.codecs.lossy.hashing import draws
from gradstore.errors import CorruptError
from gradstore.runtime.deferred import deferred_kernel
from gradstore.values.dtypes import Array


@dataclass(frozen=True, kw_only=True)
class RandomK(LossyCodec):
    """Keeps k of the d values, drawn without replacement, and multiplies them by d / k so that it is unbiased.

    Parts: `seed`, and the `values` as they were. Their `indices` follow from the seed.
    """

    ratio: float = 0.01
    seed: int | None = None

    id = "randomk"

    def __post_init__(self) -> None:
        options.positive(self, "ratio", most=1)
        options.seed(self)

    def compress(self, values: Array, hints: Hints) -> Parts:
        indices = _sample(hints.seed, share_of(values.size, self.ratio), values.size)
        return {"seed": np.array(hints.seed, np.uint64), "values": values.reshape(-1)[indices]}

    @staticmethod
    def decompress(parts: Parts, shape: Shape) -> Sparse:
        indices = RandomK.derived(parts, shape)["indices"]
        return Sparse(indices, parts["values"].astype(np.float64) * (math.prod(shape) / len(indices)))

    @staticmethod
    def derived(parts: Parts, shape: Shape) -> Parts:
        k, size = len(part(parts, "values", "f", (None,))), math.prod(shape)
        if not 0 < k <= size:
            raise CorruptError(f"it keeps {k} of {size} values")
        return {"indices": _sample(int(part(parts, "seed", "u", ())), k, size)}


def _sample(seed: int, k: int, size: int) -> Array:
    taken = np.zeros(size, bool)
    _floyd(draws(seed, 0, k, size - k + 1, growth=1), taken)
    return np.flatnonzero(taken)


@deferred_kernel
def _floyd(drawn: Array, taken: Array) -> None:
    """Floyd's sampling: draw i is at most `size - k + i`, and if it is taken already, that index is."""
    for i in range(len(drawn)):
        taken[len(taken) - len(drawn) + i if taken[drawn[i]] else drawn[i]] = True
