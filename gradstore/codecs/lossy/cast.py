from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gradstore.codecs.base import refuse
from gradstore.codecs.lossy.base import Hints, LossyCodec, Parts, Shape, part
from gradstore.codecs.lossy.floats import LARGEST, largest
from gradstore.values.dtypes import DTYPES, Array

_FLOAT8 = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}
_ALIASES = {"float8": "float8_e4m3fn", "float8_e4m3": "float8_e4m3fn"}


@dataclass(frozen=True, kw_only=True)
class Cast(LossyCodec):
    """Rounds to the narrower float type `dtype`, ties to even. Example: `"cast:dtype=float16"`.

    `dtype` is float16, bfloat16, float8_e4m3fn or float8_e5m2. For float8, the tensor is first scaled to the type's
    range. Parts: `values`, and for float8 `scale`.
    """

    dtype: str = "bfloat16"

    id = "cast"
    contractive = True

    def __post_init__(self) -> None:
        name = str(getattr(self.dtype, "__name__", self.dtype)).removeprefix("torch.")
        if _ALIASES.get(name, name) not in ("float16", "bfloat16", *_FLOAT8):
            refuse("cast: dtype", "float16, bfloat16, float8_e4m3fn (or just float8) or float8_e5m2", self.dtype)
        object.__setattr__(self, "dtype", _ALIASES.get(name, name))

    def compress(self, values: Array, hints: Hints) -> Parts:
        kind = DTYPES[self.dtype].numpy
        if self.dtype not in _FLOAT8:
            return {"values": np.clip(values, -LARGEST[self.dtype], LARGEST[self.dtype]).astype(kind)}
        scale = np.float64(max(largest(values) / _FLOAT8[self.dtype], 5e-324))
        scaled = np.clip(values / scale, -_FLOAT8[self.dtype], _FLOAT8[self.dtype])
        return {"values": scaled.astype(kind), "scale": np.array(scale)}

    @staticmethod
    def decompress(parts: Parts, shape: Shape) -> Array:
        values = part(parts, "values", "fV", shape).astype(np.float32)
        return values * part(parts, "scale", "f", ()) if "scale" in parts else values

    def _violations(self, values: Array, decoded: Callable[[], Array]) -> Array | None:
        """Values that would round to infinity stay exact, or they would look like an overflow in training."""
        if self.dtype in _FLOAT8 or largest(values) <= LARGEST[self.dtype]:
            return None
        return np.asarray(np.isinf(values.astype(DTYPES[self.dtype].numpy)))
