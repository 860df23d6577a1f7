"""The codecs `qsgd` and `ternary`, which round stochastically to multiples of one scale."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from gradstore.codecs.base import IntRange
from gradstore.codecs.lossy.base import Hints, LossyCodec, Parts, Seed, Shape, part
from gradstore.codecs.lossy.floats import largest, sums
from gradstore.values.dtypes import Array


class _Multiples(LossyCodec):
    @staticmethod
    def decompress(parts: Parts, shape: Shape) -> Array:
        return np.asarray(part(parts, "codes", "i", shape) * part(parts, "scale", "f", ()).astype(np.float64))


def _round_stochastically(values: Array, scale: float, levels: int, hints: Hints) -> Parts:
    """Round up with a probability equal to the fractional part, which makes the result unbiased."""
    scale = max(scale, 5e-324)
    lifted = np.clip(values / np.float64(scale), -levels, levels) + hints.generator().random(values.shape)
    codes = np.minimum(np.floor(lifted), levels).astype(np.min_scalar_type(-levels - 1))
    return {"codes": codes, "scale": np.array(scale)}


@dataclass(frozen=True, kw_only=True)
class QSGD(_Multiples):
    """QSGD (Alistarh et al., 2017): rounds each value at random to a multiple of the tensor's L2 norm over `levels`.

    Example: `"qsgd:levels=16"`. Parts: `scale`, and the signed `codes` that it multiplies.
    """

    levels: Annotated[int, IntRange(1, 1 << 30)] = 256
    seed: Seed = None

    id = "qsgd"

    def compress(self, values: Array, hints: Hints) -> Parts | None:
        found = sums(flat := values.reshape(-1), flat)
        scale = math.sqrt(found.xx) / self.levels * found.unit
        return _round_stochastically(values, scale, self.levels, hints) if math.isfinite(scale) else None


@dataclass(frozen=True, kw_only=True)
class Ternary(_Multiples):
    """TernGrad (Wen et al., 2017) without clipping: each value becomes, at random, 0 or the signed largest magnitude.

    Example: `"ternary:seed=1"`. Parts: `scale`, and the `codes` -1, 0 and 1 that it multiplies.
    """

    seed: Seed = None

    id = "ternary"

    def compress(self, values: Array, hints: Hints) -> Parts:
        return _round_stochastically(values, largest(values), 1, hints)
