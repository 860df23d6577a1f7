"""Code a whole array exactly and on its own, in the calling thread."""

from collections.abc import Sequence

import numpy as np

from gradstore.codecs import tiles
from gradstore.codecs.base import TileCodec
from gradstore.codecs.lossless import Lossless
from gradstore.errors import CorruptError
from gradstore.values.dtypes import Array, Spec

_LOSSLESS = Lossless()


def exact_chunks(words: Array, spec: Spec, codec: TileCodec = _LOSSLESS) -> list[bytes]:
    """A chunk for each tile of an array, given its flat words."""
    matrix = words.reshape(tiles.grid(spec).size)
    return [codec.encode(tiles.cut(matrix, spec, tile), spec.dtype, ()).data for tile in range(tiles.grid(spec).count)]


def exact_words(chunks: Sequence[memoryview], spec: Spec, codec: TileCodec = _LOSSLESS) -> Array:
    """Undo `exact_chunks`."""
    grid = tiles.grid(spec)
    if len(chunks) != grid.count:
        raise CorruptError(f"an array of {spec} has {len(chunks)} chunks for its {grid.count} tiles")
    matrix = np.empty(grid.size, spec.dtype.word)
    for tile, chunk in enumerate(chunks):
        codec.decode(chunk, spec.dtype, (), out := np.empty(grid.shape(tile), matrix.dtype))
        grid.place(matrix, tile)[...] = out
    return matrix
