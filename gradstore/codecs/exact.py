"""Code a whole array exactly, in the calling thread."""

from collections.abc import Sequence

import numpy as np

from gradstore.codecs import tiles
from gradstore.codecs.base import TileCodec
from gradstore.codecs.lossless import Lossless
from gradstore.codecs.streams import split_into_blocks
from gradstore.errors import CorruptError
from gradstore.values.dtypes import Array, Spec

_LOSSLESS = Lossless()


def exact_chunks(words: Array, spec: Spec, codec: TileCodec = _LOSSLESS) -> list[bytes]:
    """A chunk for each tile of an array, given its flat words; then the pieces of what they share, if that pays."""
    matrix, numbers = words.reshape(tiles.grid(spec).size), range(tiles.grid(spec).count)
    alone = [codec.encode(tiles.cut(matrix, spec, tile), spec.dtype, ()).data for tile in numbers]
    if not (shared := codec.wants_predictor(spec) and codec.fit_predictor(matrix, spec, lambda tile: ())):
        return alone
    others = (shared.encode(tile, tiles.cut(matrix, spec, tile), ()) for tile in numbers)
    best = [min(own, other.data, key=len) if other else own for own, other in zip(alone, others, strict=True)]
    return min(alone, best + split_into_blocks(shared.to_bytes()), key=lambda chunks: sum(map(len, chunks)))


def exact_words(
    chunks: Sequence[memoryview], spec: Spec, codec: TileCodec = _LOSSLESS, bases: Sequence[Array] = ()
) -> Array:
    """Undo `exact_chunks`, giving a matrix as `bases` are."""
    grid = tiles.grid(spec)
    if len(chunks) < grid.count:
        raise CorruptError(f"an array of {spec} has {len(chunks)} chunks for its {grid.count} tiles")
    shared = codec.read_predictor(b"".join(chunks[grid.count :]), spec) if len(chunks) > grid.count else None
    matrix = np.empty(grid.size, spec.dtype.word)
    for tile, chunk in enumerate(chunks[: grid.count]):
        earlier, out = [tiles.cut(base, spec, tile) for base in bases], np.empty(grid.shape(tile), matrix.dtype)
        if shared:
            shared.decode(tile, chunk, earlier, out)
        else:
            codec.decode(chunk, spec.dtype, earlier, out)
        grid.view(matrix, tile)[...] = out
    return matrix
