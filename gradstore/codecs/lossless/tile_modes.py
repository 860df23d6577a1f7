"""Encode a tile in the mode that suits its data, and decode a chunk by the mode in its header.

A chunk as long as its tile is raw. Any other chunk starts with a header byte: bits 0-2 hold the mode, bits 3-4 the
number of bases, bit 5 whether the tile is pruned, and bit 6 whether the tensor's factors are part of the prediction.
Bit 7 adds 8 to the mode. Only chunks with the codec id `lossless/2` may use such a mode, the tapered one.

Modules that contain kernels are imported inside functions, because importing numba is slow.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gradstore.codecs.base import FULL_COST, Encoded, sparse_cost
from gradstore.codecs.raw import RAW
from gradstore.codecs.streams import Reader, Writer
from gradstore.codecs.tiles import read_only
from gradstore.errors import CorruptError
from gradstore.values.dtypes import DTYPES, Array, DType

if TYPE_CHECKING:
    from gradstore.codecs.lossless.predictor import FactorTerm

SAME, BYTES, PLANES, SCALED, SPARSE, PREDICTED, HALVES, DICTIONARY, TAPERED = range(9)
NAMES = ("same", "bytes", "planes", "scaled", "sparse", "predicted", "halves", "dictionary", "tapered")

MIN_CODED_BYTES = 128  # in a smaller tile, the entropy coder's tables cost more than they save
MIN_SCALED_WORDS = 128
MIN_PRUNED_WORDS = 4096
SPARSE_SHARE = 0.25  # if a larger share of the non-zero words has changed, the predicted mode beats the sparse mode
_BASE_COUNTS = {SAME: (0, 1), SPARSE: (1,), PREDICTED: (1, 2)}  # the other modes use no base
_HALF_TYPES = ((16, DTYPES["bfloat16"]), (0, DTYPES["uint16"]))  # the shift and dtype of each half of a float32

TermAt = Callable[[Array | None, Array | None], "FactorTerm"]
"""Returns the factors' prediction for one tile, given a row mask and a column mask. None selects everything."""


class Header(NamedTuple):
    mode: int
    base_count: int = 0
    pruned: bool = False
    factored: bool = False

    def to_bytes(self) -> bytes:
        flags = self.base_count << 3 | self.pruned << 5 | self.factored << 6
        return bytes([self.mode & 7 | flags | self.mode >> 3 << 7])


_VALID_HEADERS = {
    header.to_bytes(): header
    for pruned in (False, True)
    for header in (
        *(Header(mode, count, pruned) for mode in range(len(NAMES)) for count in _BASE_COUNTS.get(mode, (0,))),
        *(Header(PREDICTED, count, pruned, True) for count in range(3)),
        Header(DICTIONARY, 0, pruned, True),
    )
}


def header(chunk: memoryview) -> Header:
    if not (found := _VALID_HEADERS.get(bytes(chunk[:1]))):
        raise CorruptError("a lossless chunk does not begin with a known mode")
    return found


class _Candidate(NamedTuple):
    mode: int
    body: Writer
    base_count: int = 0
    cost: int = FULL_COST
    pruned: bool = False


class Encoder(NamedTuple):
    """Chooses a mode for tiles of one dtype."""

    dtype: DType
    may_taper: bool = False

    def encode(self, tile: Array, bases: Sequence[Array]) -> Encoded:
        best = self._best_candidate(tile, bases)
        if best is None or 1 + len(best.body) >= tile.nbytes:
            return RAW.encode(tile, self.dtype, ())
        return Encoded(best.body.finish(Header(best.mode, best.base_count, best.pruned).to_bytes()), best.cost)

    def _best_candidate(self, tile: Array, bases: Sequence[Array]) -> _Candidate | None:
        nonzero = int(np.count_nonzero(tile))
        if not nonzero:
            return _Candidate(SAME, Writer(), cost=1)
        if tile.nbytes < MIN_CODED_BYTES:
            return None
        if bases:
            is_changed = tile != bases[0]
            changed = int(np.count_nonzero(is_changed))
            if not changed:
                return _Candidate(SAME, Writer(), 1, sparse_cost(tile, 0))
            if changed < tile.size * 0.99 and (candidate := self._pruned(tile, bases, is_changed, changed)):
                return candidate
            if candidate := self._with_bases(tile, bases, changed, nonzero):
                return candidate
        pruned = nonzero < tile.size * 0.99 and self._pruned(tile, (), tile, nonzero)
        return pruned or self._without_bases(tile)

    def _pruned(self, tile: Array, bases: Sequence[Array], live: Array, changed: int) -> _Candidate | None:
        """Encode only the rows and columns in which `live` has a non-zero element, if that leaves out enough."""
        if tile.size < MIN_PRUNED_WORDS or len(tile) == 1:
            return None
        from gradstore.codecs.lossless.pruning import Pruning

        pruning = Pruning.of(live)
        if not pruning or (bases and changed <= math.prod(pruning.shape) * SPARSE_SHARE):
            return None  # the sparse mode skips unchanged rows just as cheaply
        core, core_bases = pruning.gather(tile), [pruning.gather(base) for base in bases]
        if not bases:
            inner = self._without_bases(core)
        elif delta := self._with_bases(core, core_bases, changed, int(np.count_nonzero(core))):
            inner = delta._replace(cost=min(delta.cost, sparse_cost(tile, core.size)))
        else:
            return None
        pruning.write(body := Writer())
        body.extend(inner.body)
        return inner._replace(body=body, pruned=True)

    def _with_bases(self, tile: Array, bases: Sequence[Array], changed: int, nonzero: int) -> _Candidate | None:
        """Encode the tile as a delta, or return None if the tile is about as small without its bases."""
        dtype, body, is_clear_win = self.dtype, Writer(), changed <= nonzero * SPARSE_SHARE
        if dtype.mantissa and not is_clear_win:
            from gradstore.codecs.lossless import patterns, predicted

            if not (weights := predicted.weights_for(tile, dtype, bases)):
                return None
            weights.write(body)
            if not predicted.encode(body, tile, dtype, weights.predict(bases, dtype.mantissa)):
                return None
            delta, is_clear_win = _Candidate(PREDICTED, body, weights.base_count), not any(patterns.detect(tile, dtype))
        else:
            _encode_sparse(body, tile.reshape(-1), bases[0].reshape(-1))
            delta = _Candidate(SPARSE, body, 1, sparse_cost(tile, changed))
        return delta if is_clear_win or len(body) < 0.95 * len(self._without_bases(tile).body) else None

    def _without_bases(self, tile: Array, try_dictionary: bool = True) -> _Candidate:
        """Try each mode that could suit the tile, and return the smallest. Most gradients try only `scaled`."""
        dtype = self.dtype
        bodies: defaultdict[int, Writer] = defaultdict(Writer)
        if dtype.mantissa and tile.size >= MIN_SCALED_WORDS:
            from gradstore.codecs.lossless import dictionary, patterns, scaled, tapered

            repetitive, rounded, rescaled, denormal = patterns.detect(tile, dtype)
            if rescaled and try_dictionary and (ranked := dictionary.rank(tile)):
                body, inner = bodies[DICTIONARY], self._without_bases(ranked[1], try_dictionary=False)
                ranked[0].write(body)
                body.varint(inner.mode)
                body.extend(inner.body)
                repetitive &= (
                    len(body) < tile.size
                )  # otherwise the dictionary explains the repeats better than zstd would
            if denormal and self.may_taper:
                escapes = tapered.encode(bodies[TAPERED], tile)
            else:
                escapes = scaled.encode(bodies[SCALED], tile, dtype)
            try_planes = escapes * 16 > tile.size or repetitive
            if rounded:
                for shift, half_type in _HALF_TYPES:
                    half = read_only((tile >> shift).astype(half_type.word))
                    bodies[HALVES].sized(Encoder(half_type).encode(half, ()).data)
        else:
            try_planes, repetitive = True, not dtype.is_float or dtype.word_size == 1 or _has_repeats(tile)
        if repetitive:
            bodies[BYTES].stream(tile.view(np.uint8), repeats=True)
        if try_planes:
            bodies[PLANES].planes(tile)
        return _Candidate(*min(bodies.items(), key=lambda item: len(item[1])))


def _encode_sparse(body: Writer, words: Array, base: Array) -> None:
    """The count of changed words, their indices, and their differences -1, +1, -2, ... written as 0, 1, 2, ..."""
    indices = np.flatnonzero(words != base)
    differences = words[indices] - base[indices]
    body.varint(len(indices))
    body.indices(indices)
    body.numbers(((differences << 1) ^ -(differences >> 8 * words.itemsize - 1)) - 1)


def _has_repeats(tile: Array) -> bool:
    sample = tile.reshape(-1)[:: tile.size // 256 | 1]
    return len(np.unique(sample)) < 0.9 * len(sample)


def decode(chunk: memoryview, dtype: DType, bases: Sequence[Array], out: Array, term_at: TermAt | None = None) -> None:
    if len(chunk) == out.nbytes:
        RAW.decode(chunk, dtype, (), out)
        return
    (mode, base_count, pruned, factored), reader = header(chunk), Reader(chunk[1:])
    if base_count > len(bases) or (factored and not term_at):
        raise CorruptError("a lossless chunk needs a base or factors that its payload entry lacks")
    bases, term_at = bases[:base_count], term_at if factored else None
    if pruned:
        from gradstore.codecs.lossless.pruning import Pruning

        pruning = Pruning.read(reader, out.shape)
        core = np.empty(pruning.shape, out.dtype)
        term = term_at(pruning.rows, pruning.columns) if term_at else None
        _decode_body(reader, mode, dtype, [pruning.gather(base) for base in bases], core, term)
        out[...] = bases[0] if bases else 0
        pruning.scatter(core, out)
    else:
        _decode_body(reader, mode, dtype, bases, out, term_at(None, None) if term_at else None)
    reader.finish()


def _decode_body(
    reader: Reader, mode: int, dtype: DType, bases: Sequence[Array], out: Array, term: "FactorTerm | None" = None
) -> None:
    if mode == SCALED and dtype.mantissa:
        from gradstore.codecs.lossless import scaled

        scaled.decode(reader, dtype, out)
    elif mode == PREDICTED and dtype.mantissa:
        from gradstore.codecs.lossless import predicted, predictor

        if term and not bases:
            prediction = term.predict(dtype)
        else:
            prediction = predictor.BaseWeights.read(reader).predict(bases, dtype.mantissa, term)
        predicted.decode(reader, dtype, prediction, out)
    elif mode == TAPERED and dtype.mantissa == 10:
        from gradstore.codecs.lossless import tapered

        tapered.decode(reader, out)
    elif mode == HALVES and dtype.mantissa == 23:
        out[...], half = 0, np.empty(out.shape, np.uint16)
        for shift, half_type in _HALF_TYPES:
            decode(reader.sized(half.nbytes), half_type, (), half)
            out |= np.left_shift(half, shift, dtype=out.dtype)
    elif mode == DICTIONARY and dtype.mantissa == 23:
        from gradstore.codecs.lossless import dictionary, predicted

        table = dictionary.Dictionary.read(reader, out.size)
        if term:
            predicted.decode(reader, dtype, table.rank_prediction(term.predict(dtype)), out)
        elif (inner := reader.varint(HALVES)) in _BASE_COUNTS:
            raise CorruptError("a dictionary chunk holds a mode that needs a base")
        else:
            _decode_body(reader, inner, dtype, (), out)
        table.unrank(out)
    elif mode == SPARSE:
        indices = reader.indices(reader.varint(out.size), out.size)
        zigzag = reader.numbers(len(indices), out.dtype) + 1
        out[...] = bases[0]
        out.reshape(-1)[indices] += (zigzag >> 1) ^ -(zigzag & 1)
    elif mode == PLANES:
        reader.planes(out)
    elif mode == BYTES:
        out.reshape(-1).view(np.uint8)[:] = reader.stream(out.nbytes)
    elif mode == SAME:
        out[...] = bases[0] if bases else 0
    else:
        raise CorruptError(f"a chunk of {dtype.name} has a mode for another dtype")
