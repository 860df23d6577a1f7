"""The codecs `qsgd` and `ternary`, which round at random to multiples of one scale."""

import math
from dataclasses import dataclass

import numpy as np

from gradstore.codecs import options
from gradstore.codecs.lossy.base import Hints, LossyCodec, Parts, Shape, part
from gradstore.codecs.lossy.floats import largest, sums
from gradstore.values.dtypes import Array


class _Multiples(LossyCodec):
    """Parts: `scale`, and the signed `codes` that it multiplies."""

    @staticmethod
    def decompress(parts: Parts, shape: Shape) -> Array:
        return np.asarray(part(parts, "codes", "i", shape) * part(parts, "scale", "f", ()).astype(np.float64))


def _rounded(values: Array, scale: float, levels: int, hints: Hints) -> Parts:
    """Up with a chance equal to the fraction, which makes it unbiased."""
    scale = max(scale, 5e-324)
    lifted = np.clip(values / np.float64(scale), -levels, levels) + hints.generator().random(values.shape)
    codes = np.minimum(np.floor(lifted), levels).astype(np.min_scalar_type(-levels - 1))
    return {"codes": codes, "scale": np.array(scale)}


@dataclass(frozen=True, kw_only=True)
class QSGD(_Multiples):
    """Alistarh et al., 2017: rounds each value at random to one of `levels` equal parts of the tensor's L2 norm."""

    levels: int = 256
    seed: int | None = None

    id = "qsgd"

    def __post_init__(self) -> None:
        options.integer(self, "levels", 1, 1 << 30)
        options.seed(self)

    def compress(self, values: Array, hints: Hints) -> Parts | None:
        found = sums(flat := values.reshape(-1), flat)
        scale = math.sqrt(found.xx) / self.levels * found.unit
        return _rounded(values, scale, self.levels, hints) if math.isfinite(scale) else None


@dataclass(frozen=True, kw_only=True)
class Ternary(_Multiples):
    """TernGrad (Wen et al., 2017), without its clipping: each value becomes zero or the largest magnitude, signed."""

    seed: int | None = None

    id = "ternary"

    def __post_init__(self) -> None:
        options.seed(self)

    def compress(self, values: Array, hints: Hints) -> Parts:
        return _rounded(values, largest(values), 1, hints)
