from dataclasses import dataclass

import numpy as np

from gradstore.codecs.lossy.base import Hints, LossyCodec, Parts, Seed, Shape, part
from gradstore.values.dtypes import Array

_LEAST, _MOST = -1074, 1023
_POWERS = np.concatenate([1 << np.arange(52, dtype=np.int64), np.arange(1, 2047, dtype=np.int64) << 52]).view(float)


@dataclass(frozen=True, kw_only=True)
class Natural(LossyCodec):
    """Natural compression (Horváth et al., 2019): rounds each value at random to a neighbouring power of two.

    Example: `"natural:seed=1"`. Parts: `signs` (-1, 0 or 1), and the `exponents` of the non-zero values.
    """

    seed: Seed = None

    id = "natural"
    contractive = True  # the expected squared error is at most 1/8 of the input's squared norm

    def compress(self, values: Array, hints: Hints) -> Parts:
        fractions, exponents = np.frexp(np.abs(values[values != 0]))
        goes_up = hints.generator().random(len(fractions), values.dtype) < 2 * fractions - 1
        exponents = np.minimum(exponents - 1 + goes_up, _MOST).astype(np.int16)
        return {"signs": np.sign(values).astype(np.int8), "exponents": exponents}

    @staticmethod
    def decompress(parts: Parts, shape: Shape) -> Array:
        values = part(parts, "signs", "i", shape).reshape(-1).astype(np.float64)
        exponents = part(parts, "exponents", "i", (int(np.count_nonzero(values)),))
        values[values != 0] *= _POWERS[exponents.astype(np.intp) - _LEAST]
        return values
