import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from gradstore.codecs.base import FloatRange
from gradstore.codecs.lossy.base import Hints, LossyCodec, Parts, Seed, Shape, Sparse, part, share_of, splitmix
from gradstore.errors import CorruptError
from gradstore.runtime.deferred import deferred_kernel
from gradstore.values.dtypes import Array


@dataclass(frozen=True, kw_only=True)
class RandomK(LossyCodec):
    """Keeps a random share `ratio` of the values, k out of d, and multiplies them by d / k to stay unbiased.

    Example: `"randomk:ratio=0.01"`. Parts: `seed` and the unscaled `values`. Their `indices` are derived from the seed.
    """

    ratio: Annotated[float, FloatRange(1)] = 0.01
    seed: Seed = None

    id = "randomk"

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
            raise CorruptError(f"a randomk payload keeps {k} of {size} values")
        return {"indices": _sample(int(part(parts, "seed", "u", ())), k, size)}


def _sample(seed: int, k: int, size: int) -> Array:
    taken = np.zeros(size, bool)
    _floyd(splitmix(seed, 0, k, size - k + 1, growth=1), taken)
    return np.flatnonzero(taken)


@deferred_kernel
def _floyd(drawn: Array, taken: Array) -> None:
    """Floyd's sampling without replacement: take draw i or, if that is already taken, the index `size - k + i`."""
    for i in range(len(drawn)):
        taken[len(taken) - len(drawn) + i if taken[drawn[i]] else drawn[i]] = True
