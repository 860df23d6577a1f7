"""Choose how to code a tile, and dispatch on that choice when decoding.

A chunk as long as its tile is raw. Any other begins with one byte: the mode in bits 0-2, the number of bases
in bits 3-4, and in bit 5 whether the tile was pruned. The modules that hold kernels are imported when first
needed, as numba is slow to load.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradstore.codecs.base import FULL_COST, Encoded, sparse_cost
from gradstore.codecs.lossless import sparse
from gradstore.codecs.raw import Raw, copy_raw
from gradstore.codecs.streams import Reader, Writer
from gradstore.codecs.tiles import frozen
from gradstore.errors import CorruptError
from gradstore.values.dtypes import DTYPES, Array, DType

MIN_CODED_BYTES = 128  # below this, tables cost more than they save
MIN_SCALED_WORDS = 128
MIN_PRUNED_WORDS = 4096
SPARSE_SHARE = 0.25  # of the non-zero words; when more have moved, predicting all of them is smaller

SAME = 0  # equal to the base, or without one all zero bits
BYTES, PLANES, SCALED, SPARSE, PREDICTED, HALVES, DICTIONARY = range(1, 8)

_REACHES = {SAME: (0, 1), SPARSE: (1,), PREDICTED: (1, 2)}
_HALVES = ((16, DTYPES["bfloat16"]), (0, DTYPES["uint16"]))
_HEADERS = {
    bytes([mode | reach << 3 | pruned << 5]): (mode, reach, pruned)
    for mode in range(8)
    for reach in _REACHES.get(mode, (0,))
    for pruned in (False, True)
}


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
    chunk.varint(coded.mode | coded.reach << 3 | coded.pruned << 5)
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

        if not (reach := predicted.encode(body, tile, dtype, bases)):
            return None
        delta, is_sure = Coded(PREDICTED, body, reach), not any(texture.texture(tile, dtype))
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
            for shift, half_type in _HALVES:
                half = frozen((tile >> shift).astype(half_type.word))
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


def header(chunk: memoryview) -> tuple[int, int, bool]:
    """The mode, the number of bases, and whether the tile was pruned."""
    if not (found := _HEADERS.get(bytes(chunk[:1]))):
        raise CorruptError("a lossless chunk does not begin with a known mode")
    return found


def decode(chunk: memoryview, dtype: DType, bases: Sequence[Array], out: Array) -> None:
    if len(chunk) == out.nbytes:
        copy_raw(chunk, out)
        return
    (mode, reach, pruned), reader = header(chunk), Reader(chunk[1:])
    if reach > len(bases):
        raise CorruptError("a lossless chunk needs a base that its tensor does not name")
    bases = bases[:reach]
    if pruned:
        from gradstore.codecs.lossless.pruning import Pruning

        pruning = Pruning.read(reader, out.shape)
        core = np.empty(pruning.shape, out.dtype)
        _decode_body(reader, mode, dtype, [pruning.gather(base) for base in bases], core)
        out[...] = bases[0] if bases else 0
        pruning.scatter(core, out)
    else:
        _decode_body(reader, mode, dtype, bases, out)
    reader.finish()


def _decode_body(reader: Reader, mode: int, dtype: DType, bases: Sequence[Array], out: Array) -> None:
    if mode == SCALED and dtype.mantissa:
        from gradstore.codecs.lossless import scaled

        scaled.decode(reader, dtype, out)
    elif mode == PREDICTED and dtype.mantissa:
        from gradstore.codecs.lossless import predicted

        predicted.decode(reader, dtype, bases, out)
    elif mode == HALVES and dtype.mantissa == 23:
        out[...], half = 0, np.empty(out.shape, np.uint16)
        for shift, half_type in _HALVES:
            decode(reader.sized(half.nbytes), half_type, (), half)
            out |= np.left_shift(half, shift, dtype=out.dtype)
    elif mode == DICTIONARY and dtype.mantissa == 23:
        from gradstore.codecs.lossless.dictionary import Dictionary

        words, inner = Dictionary.read(reader, out.size), reader.varint(HALVES)
        if inner in _REACHES:
            raise CorruptError("a dictionary chunk holds a mode that needs a base")
        _decode_body(reader, inner, dtype, (), out)
        words.undo(out)
    elif mode == SPARSE:
        sparse.decode(reader, bases[0], out)
    elif mode == PLANES:
        reader.planes(out)
    elif mode == BYTES:
        out.reshape(-1).view(np.uint8)[:] = reader.stream(out.nbytes)
    elif mode == SAME:
        out[...] = bases[0] if bases else 0
    else:
        raise CorruptError(f"a chunk of {dtype.name} has a mode for another dtype")
