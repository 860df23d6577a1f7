"""The `lossless` codec. `tile_modes` picks a mode for each tile; the larger modes have a module each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from gradstore.codecs import tiles
from gradstore.codecs.base import BasesOf, Choice, Encoded, SharedPredictor, TileCodec
from gradstore.codecs.lossless import probes, tile_modes
from gradstore.codecs.raw import RAW
from gradstore.values.dtypes import Array, DType, Spec

MIN_FACTORED_WORDS = 2048
MIN_FACTORED_ROWS = 8


@dataclass(frozen=True, kw_only=True)
class Lossless(TileCodec):
    """The default codec: bit-exact, and never larger than `raw`.

    `level="max"` is slower, and saves more by predicting each matrix from low-rank factors.
    Example: `store.put(grads, codec="lossless:level=max")`.
    """

    level: Annotated[Literal["default", "max"], Choice(("default", "max"))] = "default"

    id = "lossless"
    _may_taper = False

    def __str__(self) -> str:
        return Lossless.id if self.level == "default" else f"{Lossless.id}:level={self.level}"

    def for_dtype(self, dtype: DType) -> TileCodec:
        return Lossless2(level=self.level) if dtype.name == "float16" else self

    def encode(self, tile: Array, dtype: DType, bases: Sequence[Array], negligible: bool = False) -> Encoded:
        if negligible and not bases and self.level == "default":
            return RAW.encode(tile, dtype, ())
        return tile_modes.Encoder(dtype, self._may_taper).encode(tile, bases)

    def decode(self, chunk: memoryview, dtype: DType, bases: Sequence[Array], out: Array) -> None:
        tile_modes.decode(chunk, dtype, bases, out)

    def wants_predictor(self, spec: Spec) -> bool:
        return self.level == "max" and _can_have_factors(spec)

    def fit_predictor(self, matrix: Array, spec: Spec, bases_of: BasesOf) -> SharedPredictor | None:
        from gradstore.codecs.lossless.factored import FactorPredictor

        return FactorPredictor.fit(matrix, spec, bases_of)

    def read_predictor(self, data: bytes, spec: Spec) -> SharedPredictor:
        from gradstore.codecs.lossless.factored import FactorPredictor

        return FactorPredictor.from_bytes(data, spec) if _can_have_factors(spec) else super().read_predictor(data, spec)

    def base_count(self, chunk: memoryview, tile_bytes: int) -> int:
        return 0 if len(chunk) == tile_bytes else tile_modes.header(chunk).base_count

    def probe(self, matrix: Array, dtype: DType) -> bytes:
        return probes.take(matrix, dtype)

    def wants_base(self, probe: bytes, base_probe: bytes, dtype: DType, size: int) -> bool:
        return probes.shows_gain(probe, base_probe, dtype, size)


class Lossless2(Lossless):
    """The byte format in which `lossless` stores float16 arrays. It adds the tapered mode."""

    id = "lossless/2"
    _may_taper = True


def _can_have_factors(spec: Spec) -> bool:
    rows, columns = tiles.grid(spec).size
    return bool(spec.dtype.mantissa) and rows * columns >= MIN_FACTORED_WORDS and rows >= MIN_FACTORED_ROWS
