"""The codec `lossless`. `modes` chooses how to code a tile; each way has a file of its own."""

from collections.abc import Sequence
from dataclasses import dataclass

from gradstore.codecs.base import Encoded, TileCodec
from gradstore.codecs.lossless import modes, probes
from gradstore.codecs.raw import Raw
from gradstore.values.dtypes import Array, DType


@dataclass(frozen=True)
class Lossless(TileCodec):
    """Exact, and never larger than raw."""

    id = "lossless"

    def encode(self, tile: Array, dtype: DType, bases: Sequence[Array], slight: bool = False) -> Encoded:
        return Raw().encode(tile, dtype, ()) if slight and not bases else modes.encode(tile, dtype, bases)

    def decode(self, chunk: memoryview, dtype: DType, bases: Sequence[Array], out: Array) -> None:
        modes.decode(chunk, dtype, bases, out)

    def reach(self, chunk: memoryview, tile_bytes: int) -> int:
        return 0 if len(chunk) == tile_bytes else modes.header(chunk)[1]

    def probe(self, matrix: Array, dtype: DType) -> bytes:
        return probes.take(matrix, dtype)

    def wants_base(self, probe: bytes, base_probe: bytes, dtype: DType, size: int) -> bool:
        return probes.shows_gain(probe, base_probe, dtype, size)
