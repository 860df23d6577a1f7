from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradstore.codecs.base import Encoded, TileCodec
from gradstore.errors import CorruptError
from gradstore.values.dtypes import Array, DType


@dataclass(frozen=True)
class Raw(TileCodec):
    """Stores a tensor's little-endian bytes uncompressed. Example: `store.put(grads, codec="raw")`."""

    id = "raw"

    def encode(self, tile: Array, dtype: DType, bases: Sequence[Array], negligible: bool = False) -> Encoded:
        return Encoded(tile.tobytes())

    def decode(self, chunk: memoryview, dtype: DType, bases: Sequence[Array], out: Array) -> None:
        if len(chunk) != out.nbytes:
            raise CorruptError(f"a raw chunk has {len(chunk)} bytes for a tile of {out.nbytes}")
        np.copyto(out, np.ndarray(out.shape, out.dtype, chunk))


RAW = Raw()
