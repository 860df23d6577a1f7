"""The codec `lossless`. `choosing` picks a mode for each tile; each mode has a file of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from gradstore.codecs import options, tiles
from gradstore.codecs.base import Encoded, SharedPredictor, TileCodec
from gradstore.codecs.lossless import choosing, decoding, probes, tile_modes
from gradstore.codecs.raw import Raw
from gradstore.values.dtypes import Array, DType, Spec

MIN_FACTORED_WORDS = 2048
MIN_FACTORED_LINES = 8


@dataclass(frozen=True, kw_only=True)
class Lossless(TileCodec):
    """Exact, and never larger than raw. `level="max"` is slower, and also predicts matrices from their factors."""

    level: Literal["default", "max"] = field(default="default", metadata={"silent": "default"})

    id = "lossless"

    def __post_init__(self) -> None:
        if self.level not in ("default", "max"):
            options.refuse(self, "level", "default or max")

    def encode(self, tile: Array, dtype: DType, bases: Sequence[Array], slight: bool = False) -> Encoded:
        is_raw = slight and not bases and self.level == "default"
        return Raw().encode(tile, dtype, ()) if is_raw else choosing.encode(tile, dtype, bases)

    def decode(self, chunk: memoryview, dtype: DType, bases: Sequence[Array], out: Array) -> None:
        decoding.decode(chunk, dtype, bases, out)

    def wants_predictor(self, spec: Spec) -> bool:
        return self.level == "max" and _can_have_factors(spec)

    def fit_predictor(
        self, matrix: Array, spec: Spec, bases_of: Callable[[int], Sequence[Array]]
    ) -> SharedPredictor | None:
        from gradstore.codecs.lossless.factored import Factored

        return Factored.of(matrix, spec, bases_of)

    def read_predictor(self, data: bytes, spec: Spec) -> SharedPredictor:
        if not _can_have_factors(spec):
            return super().read_predictor(data, spec)
        from gradstore.codecs.lossless.factored import Factored

        return Factored.from_bytes(data, spec)

    def base_count(self, chunk: memoryview, tile_bytes: int) -> int:
        return 0 if len(chunk) == tile_bytes else tile_modes.header(chunk).reach

    def probe(self, matrix: Array, dtype: DType) -> bytes:
        return probes.take(matrix, dtype)

    def wants_base(self, probe: bytes, base_probe: bytes, dtype: DType, size: int) -> bool:
        return probes.shows_gain(probe, base_probe, dtype, size)


def _can_have_factors(spec: Spec) -> bool:
    rows, columns = tiles.grid(spec).size
    return bool(spec.dtype.mantissa) and rows * columns >= MIN_FACTORED_WORDS and rows >= MIN_FACTORED_LINES
