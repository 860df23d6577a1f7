import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from gradstore.codecs.base import Codec, FloatRange
from gradstore.codecs.lossy.base import LossyCodec
from gradstore.codecs.lossy.bounded import Bounded
from gradstore.codecs.lossy.cast import Cast
from gradstore.codecs.lossy.codebook import Codebook
from gradstore.codecs.lossy.floats import largest, unit_of
from gradstore.codecs.lossy.powersgd import PowerSGD
from gradstore.codecs.lossy.quantize import Quantize
from gradstore.codecs.lossy.sign import Sign
from gradstore.codecs.lossy.topk import TopK
from gradstore.values.dtypes import Array

SAMPLE = 1 << 14
AIMS = (0.98, 0.9)  # shares of the error budget; the second try allows for a misleading sample, or for rounding


@dataclass(frozen=True, kw_only=True)
class Adaptive(Codec):
    """Tries other codecs on each tensor, and keeps the smallest whose measured relative L2 error is at most `error`.

    It falls back to `lossless`. A tensor is stored under the id of the chosen codec. Example: `"adaptive:error=0.05"`.
    """

    error: Annotated[float, FloatRange(0.9, allow_zero=True)] = 0.01

    id = "adaptive"

    def _candidates(self, values: Array, allowed: float) -> Iterator[list[LossyCodec]]:
        """Yield lists of codecs, each from smallest to most accurate. `allowed` is relative to the norm of `values`."""
        unit = unit_of(largest(values))
        flat = values.reshape(-1) / np.float64(unit)
        dropped = np.cumsum(np.sort(flat * flat))
        budget = allowed * allowed * dropped[-1]
        yield [TopK(k=max(len(flat) - int(np.searchsorted(dropped, aim * budget, "right")), 1)) for aim in (1, 0.9)]
        bounds = (_bound(flat[:: len(flat) // SAMPLE | 1], aim * budget / len(flat)) * unit for aim in AIMS)
        yield [Bounded(abs=bound) for bound in bounds if 0 < bound < 2.0**1022]
        yield [Sign(), *(Quantize(bits=bits) for bits in (2, 4, 8)), Cast(dtype="bfloat16")]
        yield [Codebook(bins=2), Codebook(bins=16)]
        yield [PowerSGD(rank=rank, seed=0) for rank in (1, 4, 16)]


def _bound(sample: Array, mean_square: float) -> float:
    """Bisect for the largest `abs` bound with this mean squared error. Values near zero lose less than average."""
    low = high = math.sqrt(3 * mean_square)
    low, high = low / 2, max(2 * high, largest(sample))
    for _ in range(16 if low else 0):
        middle = math.sqrt(low) * math.sqrt(high)
        is_within = np.square(sample - np.rint(sample / (2 * middle)) * 2 * middle).mean() <= mean_square
        low, high = (middle, high) if is_within else (low, middle)
    return low
