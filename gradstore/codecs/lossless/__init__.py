"""The codec `lossless`. `modes` chooses how to code a tile; each way has a file of its own."""

from collections.abc import Sequence
from dataclasses import dataclass

from gradstore.codecs.base import Codec, Encoded
from gradstore.codecs.lossless import modes, probes
from gradstore.codecs.raw import Raw
from gradstore.codecs.streams import Reader
from gradstore.values.dtypes import Array, DType


@dataclass(frozen=True)
class Lossless(Codec):
    """Exact. A tile that nothing makes smaller is stored raw, which its length alone tells."""

    id = "lossless"

    def encode(self, tile: Array, dtype: DType, bases: Sequence[Array]) -> Encoded:
        coded = modes.encode(tile, dtype, bases)
        if coded is None or len(coded.body) + 1 >= tile.nbytes:
            return Raw().encode(tile, dtype, ())
        return Encoded(coded.to_bytes(), coded.cost)

    def decode(self, chunk: memoryview, dtype: DType, bases: Sequence[Array], out: Array) -> None:
        if len(chunk) == out.nbytes:
            Raw().decode(chunk, dtype, (), out)
        else:
            reader = Reader(chunk)
            modes.decode(reader, dtype, bases, out)
            reader.finish()

    def reach(self, chunk: memoryview, tile_bytes: int) -> int:
        return 0 if len(chunk) == tile_bytes else modes.reach(Reader(chunk))

    def probe(self, matrix: Array, dtype: DType) -> bytes:
        return probes.take(matrix, dtype)

    def wants_base(self, probe: bytes, base_probe: bytes, dtype: DType, size: int) -> bool:
        return probes.shows_gain(probe, base_probe, dtype, size)
