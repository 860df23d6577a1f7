from dataclasses import dataclass

import numpy as np

from gradstore.codecs.lossy.base import Hints, LossyCodec, Parts, Shape, part
from gradstore.codecs.lossy.floats import largest, unit_of
from gradstore.codecs.lossy.pieces import in_pieces
from gradstore.runtime.deferred import deferred_kernel, deferred_summing_kernel
from gradstore.values.dtypes import Array


@dataclass(frozen=True)
class Sign(LossyCodec):
    """Scaled signSGD (Karimireddy et al., 2019): each value becomes the mean magnitude with its own sign.

    Zero counts as positive. Example: `"sign"`. Parts: the mask `negative`, and `scale`.
    """

    id = "sign"
    contractive = _ignores_positions = True

    def compress(self, values: Array, hints: Hints) -> Parts:
        unit = unit_of(largest(values)) if values.dtype == np.float64 else 1.0
        flat, negative = values.reshape(-1), np.empty(values.size, bool)

        def measure(piece: slice) -> float:
            np.less(flat[piece], 0, out=negative[piece])
            return _sum_of_magnitudes(flat[piece], 1 / unit)

        mean = sum(in_pieces(measure, len(flat))) / len(flat) * unit
        return {"negative": negative.reshape(values.shape), "scale": np.array(mean, values.dtype)}

    @staticmethod
    def decompress(parts: Parts, shape: Shape) -> Array:
        negative, scale = part(parts, "negative", "b", shape).reshape(-1), part(parts, "scale", "f", ())
        values = np.empty(len(negative), np.float64 if scale.itemsize == 8 else np.float32)
        in_pieces(lambda piece: _apply_signs(negative[piece], float(scale), values[piece]), len(values))
        return values


@deferred_summing_kernel
def _sum_of_magnitudes(values: Array, scale: float) -> float:
    total = 0.0
    for i in range(len(values)):
        total += abs(np.float64(values[i]) * scale)
    return total


@deferred_kernel
def _apply_signs(negative: Array, scale: float, values: Array) -> None:
    plus = values.dtype.type(scale)
    for i in range(len(values)):
        values[i] = -plus if negative[i] else plus
