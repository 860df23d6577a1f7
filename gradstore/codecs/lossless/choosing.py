"""Choose the mode that suits a tile, and code it so. The modules that hold kernels are imported when first needed."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradstore.codecs.base import FULL_COST, Encoded, sparse_cost
from gradstore.codecs.lossless import sparse, tile_modes
from gradstore.codecs.lossless.tile_modes import BYTES, DICTIONARY, HALVES, PLANES, PREDICTED, SAME, SCALED, SPARSE
from gradstore.codecs.raw import Raw
from gradstore.codecs.streams import Writer
from gradstore.codecs.tiles import read_only
from gradstore.values.dtypes import Array, DType

MIN_CODED_BYTES = 128  # below this, tables cost more than they save
MIN_SCALED_WORDS = 128
MIN_PRUNED_WORDS = 4096
SPARSE_SHARE = 0.25  # of the non-zero words; when more have moved, predicting all of them is smaller


class Coded(NamedTuple):
    mode: int
    body: Writer
    reach: int = 0
    cost: int = FULL_COST
    pruned: bool = False


def encode(tile: Array, dtype: DType, bases: Sequence[Array]) -> Encoded:
    coded = _choose(tile, dtype, bases)
    if coded is None or 1 + len(coded.body) >= tile.nbytes:
        return Raw().encode(tile, dtype, ())
    chunk = Writer()
    chunk.put(tile_modes.Header(coded.mode, coded.reach, coded.pruned).to_bytes())
    chunk.extend(coded.body)
    return Encoded(chunk.finish(), coded.cost)


def _choose(tile: Array, dtype: DType, bases: Sequence[Array]) -> Coded | None:
    nonzero = int(np.count_nonzero(tile))
    if not nonzero:
        return Coded(SAME, Writer(), cost=1)
    if tile.nbytes < MIN_CODED_BYTES:
        return None
    if bases:
        moved = tile != bases[0]
        count = int(np.count_nonzero(moved))
        if not count:
            return Coded(SAME, Writer(), 1, sparse_cost(tile, 0))
        if count < tile.size * 0.99 and (coded := _pruned(tile, dtype, bases, moved, count)):
            return coded
        if coded := _against(tile, dtype, bases, count, nonzero):
            return coded
    return (nonzero < tile.size * 0.99 and _pruned(tile, dtype, (), tile, nonzero)) or _alone(tile, dtype)


def _pruned(tile: Array, dtype: DType, bases: Sequence[Array], live: Array, moved: int) -> Coded | None:
    if tile.size < MIN_PRUNED_WORDS or len(tile) == 1:
        return None
    from gradstore.codecs.lossless.pruning import Pruning

    pruning = Pruning.of(live)
    if not pruning or (bases and moved <= math.prod(pruning.shape) * SPARSE_SHARE):  # gaps skip rows as cheaply
        return None
    core = pruning.gather(tile)
    if bases:
        inner = _against(core, dtype, [pruning.gather(base) for base in bases], moved, int(np.count_nonzero(core)))
    else:
        inner = _alone(core, dtype)
    if not inner:
        return None
    body = Writer()
    pruning.write(body)
    body.extend(inner.body)
    cost = min(inner.cost, sparse_cost(tile, core.size)) if bases else inner.cost
    return inner._replace(body=body, cost=cost, pruned=True)


def _against(tile: Array, dtype: DType, bases: Sequence[Array], moved: int, nonzero: int) -> Coded | None:
    """A coding that uses the bases, if one is smaller than the tile alone."""
    body, is_sure = Writer(), moved <= nonzero * SPARSE_SHARE
    if dtype.mantissa and not is_sure:
        from gradstore.codecs.lossless import predicted, texture

        if not (weights := predicted.weights_for(tile, dtype, bases)):
            return None
        weights.write(body)
        if not predicted.encode(body, tile, dtype, weights.predict(bases, dtype.mantissa)):
            return None
        delta, is_sure = Coded(PREDICTED, body, weights.reach), not any(texture.texture(tile, dtype))
    else:
        sparse.encode(body, tile, bases[0])
        delta = Coded(SPARSE, body, 1, sparse_cost(tile, moved))
    return delta if is_sure or len(body) < 0.95 * len(_alone(tile, dtype).body) else None


def _alone(tile: Array, dtype: DType, is_ranked: bool = False) -> Coded:
    """The smallest of the modes that could suit the tile. For most gradients there is only one."""
    bodies: defaultdict[int, Writer] = defaultdict(Writer)
    if dtype.mantissa and tile.size >= MIN_SCALED_WORDS:
        from gradstore.codecs.lossless import scaled, texture

        repetitive, rounded, rescaled = texture.texture(tile, dtype)
        if rescaled and not is_ranked and (coded := _by_dictionary(tile, dtype)):
            bodies[DICTIONARY] = coded
            repetitive &= len(coded) < tile.size  # else the dictionary explains the repeats better than zstd would
        generic = scaled.encode(bodies[SCALED], tile, dtype) * 16 > tile.size or repetitive
        if rounded:
            for shift, half_type in tile_modes.HALF_TYPES:
                half = read_only((tile >> shift).astype(half_type.word))
                bodies[HALVES].sized(encode(half, half_type, ()).data)
    else:
        generic, repetitive = True, not dtype.is_float or dtype.word_size == 1 or _has_repeats(tile)
    if repetitive:
        bodies[BYTES].stream(tile.view(np.uint8), repeats=True)
    if generic:
        bodies[PLANES].planes(tile)
    return Coded(*min(bodies.items(), key=lambda item: len(item[1])))


def _by_dictionary(tile: Array, dtype: DType) -> Writer | None:
    from gradstore.codecs.lossless import dictionary

    if not (found := dictionary.rank(tile)):
        return None
    body, inner = Writer(), _alone(found[1], dtype, is_ranked=True)
    found[0].write(body)
    body.varint(inner.mode)
    body.extend(inner.body)
    return body


def _has_repeats(tile: Array) -> bool:
    sample = tile.reshape(-1)[:: tile.size // 256 | 1]
    return len(np.unique(sample)) < 0.9 * len(sample)
