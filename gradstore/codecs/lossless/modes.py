"""Choose how to code a tile, and dispatch on that choice when decoding.

A chunk begins with one byte: the mode in bits 0-2, the number of bases in bits 3-4, and in bit 5 whether
the tile was pruned. The modules that hold kernels are imported when first needed, as numba is slow to load.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from gradstore.codecs.base import FULL_COST
from gradstore.codecs.lossless import sparse
from gradstore.codecs.streams import Reader, Writer
from gradstore.errors import CorruptError
from gradstore.values.dtypes import Array, DType

MIN_CODED_BYTES = 128  # below this, tables cost more than they save
MIN_SCALED_WORDS = 128
MIN_PRUNED_WORDS = 4096
SPARSE_SHARE = 0.25  # of the non-zero words; when more have moved, predicting all of them is smaller
HOP_BYTES = 16384  # fetching one more base takes as long as decoding this much


class Mode(IntEnum):
    SAME = 0  # equal to the base, or without one all zero bits
    BYTES = 1
    PLANES = 2
    SCALED = 3
    SPARSE = 4
    PREDICTED = 5


@dataclass(frozen=True, slots=True)
class Coded:
    mode: Mode
    body: Writer
    reach: int = 0
    cost: int = FULL_COST
    pruned: bool = False

    def to_bytes(self) -> bytes:
        chunk = Writer()
        chunk.varint(self.mode | self.reach << 3 | self.pruned << 5)
        chunk.extend(self.body)
        return chunk.finish()


def encode(tile: Array, dtype: DType, bases: Sequence[Array]) -> Coded | None:
    """The best coding that was found, or None where the tile is too small to try."""
    nonzero = int(np.count_nonzero(tile))
    if not nonzero:
        return Coded(Mode.SAME, Writer(), cost=1)
    if tile.nbytes < MIN_CODED_BYTES:
        return None
    if bases:
        moved = tile != bases[0]
        count = int(np.count_nonzero(moved))
        if not count:
            return Coded(Mode.SAME, Writer(), 1, _sparse_cost(tile, 0))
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
    if not pruning:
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
    cost = min(inner.cost, _sparse_cost(tile, core.size)) if bases else inner.cost
    return replace(inner, body=body, cost=cost, pruned=True)


def _against(tile: Array, dtype: DType, bases: Sequence[Array], moved: int, nonzero: int) -> Coded | None:
    """A coding that uses the bases, if one is smaller than the tile alone."""
    few = moved <= nonzero * SPARSE_SHARE
    body = Writer()
    if dtype.mantissa and not few:
        from gradstore.codecs.lossless import predicted

        used = predicted.encode(body, tile, dtype, bases)
        return Coded(Mode.PREDICTED, body, used) if used else None
    sparse.encode(body, tile, bases[0])
    delta = Coded(Mode.SPARSE, body, 1, _sparse_cost(tile, moved))
    return delta if few or len(body) < 0.97 * len(_alone(tile, dtype).body) else None


def _alone(tile: Array, dtype: DType) -> Coded:
    candidates, repeats = [], True
    if dtype.mantissa and tile.size >= MIN_SCALED_WORDS:
        from gradstore.codecs.lossless import scaled

        candidates.append(Coded(Mode.SCALED, Writer()))
        if scaled.encode(candidates[0].body, tile, dtype):
            return candidates[0]
    elif dtype.is_float and dtype.word_size > 1:
        repeats = _has_repeats(tile)
    if repeats:
        candidates.append(Coded(Mode.BYTES, Writer()))
        candidates[-1].body.stream(tile.view(np.uint8), repeats=True)
    candidates.append(Coded(Mode.PLANES, Writer()))
    candidates[-1].body.planes(tile)
    return min(candidates, key=lambda coded: len(coded.body))


def _has_repeats(tile: Array) -> bool:
    sample = tile.reshape(-1)[:: tile.size // 256 | 1]
    return len(np.unique(sample)) < 0.9 * len(sample)


def _sparse_cost(tile: Array, moved: int) -> int:
    share = 3 * moved / tile.size + HOP_BYTES / (HOP_BYTES + tile.nbytes) + 1 / 16
    return min(math.ceil(FULL_COST * share), FULL_COST)


def reach(reader: Reader) -> int:
    """How many bases the chunk needs."""
    return _header(reader)[1]


def _header(reader: Reader) -> tuple[Mode, int, bool]:
    byte = reader.varint(63)
    mode, bases = byte & 7, byte >> 3 & 3
    if bases not in _BASES.get(mode, ()):
        raise CorruptError(f"a lossless chunk begins with the unknown byte {byte}")
    return Mode(mode), bases, byte >= 32


_BASES: dict[int, tuple[int, ...]] = {
    Mode.SAME: (0, 1),
    Mode.BYTES: (0,),
    Mode.PLANES: (0,),
    Mode.SCALED: (0,),
    Mode.SPARSE: (1,),
    Mode.PREDICTED: (1, 2),
}


def decode(reader: Reader, dtype: DType, bases: Sequence[Array], out: Array) -> None:
    mode, needed, pruned = _header(reader)
    if needed > len(bases):
        raise CorruptError("a lossless chunk needs a base that its tensor does not name")
    bases = bases[:needed]
    if not pruned:
        _decode_body(reader, mode, dtype, bases, out)
        return
    from gradstore.codecs.lossless.pruning import Pruning

    pruning = Pruning.read(reader, out.shape)
    core = np.empty(pruning.shape, out.dtype)
    _decode_body(reader, mode, dtype, [pruning.gather(base) for base in bases], core)
    out[...] = bases[0] if bases else 0
    pruning.scatter(core, out)


def _decode_body(reader: Reader, mode: Mode, dtype: DType, bases: Sequence[Array], out: Array) -> None:
    if mode in (Mode.SCALED, Mode.PREDICTED) and not dtype.mantissa:
        raise CorruptError(f"a chunk of {dtype.name} is coded as floats")
    match mode:
        case Mode.SAME:
            out[...] = bases[0] if bases else 0
        case Mode.BYTES:
            out.reshape(-1).view(np.uint8)[:] = reader.stream(out.nbytes)
        case Mode.PLANES:
            reader.planes(out)
        case Mode.SPARSE:
            sparse.decode(reader, bases[0], out)
        case Mode.SCALED:
            from gradstore.codecs.lossless import scaled

            scaled.decode(reader, dtype, out)
        case Mode.PREDICTED:
            from gradstore.codecs.lossless import predicted

            predicted.decode(reader, dtype, bases, out)
