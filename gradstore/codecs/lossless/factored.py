"""`level=max`: predict a tensor's tiles from the product of its low-rank factors, and from its bases where useful."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from gradstore.codecs import tiles
from gradstore.codecs.base import BasesOf, Encoded
from gradstore.codecs.lossless import dictionary, factor_search, patterns, predicted, predictor, tile_modes
from gradstore.codecs.lossless.factor_search import ScaledMatrix
from gradstore.codecs.lossless.factors import Factors
from gradstore.codecs.lossless.pruning import Pruning
from gradstore.codecs.lossless.scaled import dead_bits
from gradstore.codecs.streams import Writer
from gradstore.values.dtypes import Array, DType, Spec
from gradstore.values.words import contiguous

MIN_CORE_WORDS = 128

_TileWeights = dict[int, predictor.BaseWeights]  # by tile number, for the tiles whose bases improve the prediction


class FactorPredictor:
    """The `SharedPredictor` of `lossless`. Only encoding needs `weights`; a chunk stores its own."""

    def __init__(self, spec: Spec, factors: Factors, weights: _TileWeights) -> None:
        self._dtype, self._grid, self._factors, self._weights = spec.dtype, tiles.grid(spec), factors, weights

    @staticmethod
    def fit(matrix: Array, spec: Spec, bases_of: BasesOf) -> "FactorPredictor | None":
        words = tiles.read_only(contiguous(matrix, spec))
        precision = _precision(words, spec)
        scaled, weights = ScaledMatrix(words, spec.dtype, words, precision), _TileWeights()
        exact_rank = factor_search.exact_rank(scaled)
        # Subtracting the bases from a precise matrix of exactly low rank would only raise its rank.
        if exact_rank is None or precision < factor_search.FINE_PRECISION:
            errors, weights = _subtract_bases(words, spec, bases_of)
            if weights:
                scaled, exact_rank = ScaledMatrix(tiles.read_only(errors), spec.dtype, words, precision), None
        factors = factor_search.factorise(scaled, exact_rank)
        return FactorPredictor(spec, factors, weights) if factors else None

    @staticmethod
    def from_bytes(data: bytes, spec: Spec) -> "FactorPredictor":
        return FactorPredictor(spec, Factors.from_bytes(memoryview(data), tiles.grid(spec).size), {})

    def to_bytes(self) -> bytes:
        return self._factors.to_bytes()

    def encode(self, number: int, tile: Array, bases: Sequence[Array]) -> Encoded | None:
        weights, body, raw_bytes = self._weights.get(number) if bases else None, Writer(), tile.nbytes
        bases = bases[: weights.base_count] if weights else ()
        live = tile != bases[0] if bases else tile
        if (count := int(np.count_nonzero(live))) < MIN_CORE_WORDS:
            return None
        if pruning := Pruning.of(live) if count < tile.size * 0.99 else None:
            tile, bases = pruning.gather(tile), [pruning.gather(base) for base in bases]
        ranked = None if bases else _rank_if_rescaled(tile, self._dtype)
        for part in (pruning, weights, ranked[0] if ranked else None):
            if part:
                part.write(body)
        term = self._term(number, *((pruning.rows, pruning.columns) if pruning else (None, None)))
        prediction = weights.predict(bases, self._dtype.mantissa, term) if weights else term.predict(self._dtype)
        if ranked:
            tile, prediction = ranked[1], ranked[0].rank_prediction(prediction)
        if not predicted.encode(body, tile, self._dtype, prediction) or 1 + len(body) >= raw_bytes:
            return None
        mode = tile_modes.DICTIONARY if ranked else tile_modes.PREDICTED
        return Encoded(body.finish(tile_modes.Header(mode, len(bases), bool(pruning), factored=True).to_bytes()))

    def decode(self, number: int, chunk: memoryview, bases: Sequence[Array], out: Array) -> None:
        tile_modes.decode(chunk, self._dtype, bases, out, partial(self._term, number))

    def _term(self, number: int, row_mask: Array | None, column_mask: Array | None) -> predictor.FactorTerm:
        (top, left), (height, width) = self._grid.corner(number), self._grid.shape(number)
        rows = np.arange(height) if row_mask is None else np.flatnonzero(row_mask)
        term = self._factors.term(top + rows, slice(left, left + width))
        return term if column_mask is None or column_mask.all() else term.select_columns(np.flatnonzero(column_mask))


def _rank_if_rescaled(tile: Array, dtype: DType) -> tuple[dictionary.Dictionary, Array] | None:
    return dictionary.rank(tile) if dtype.mantissa == 23 and patterns.detect(tile, dtype).rescaled else None


def _precision(words: Array, spec: Spec) -> int:
    """The number of mantissa bits in use. An autocast gradient uses fewer than its dtype has, even after clipping."""
    if ranked := _rank_if_rescaled(tiles.cut(words, spec, 0), spec.dtype):
        return ranked[0].bits
    return spec.dtype.mantissa - dead_bits(int(np.bitwise_or.reduce(words, axis=None)), spec.dtype.mantissa)


def _subtract_bases(words: Array, spec: Spec, bases_of: BasesOf) -> tuple[Array, _TileWeights]:
    """Replace each tile that its bases predict well by the prediction error, which is left for the factors."""
    grid, errors, weights = tiles.grid(spec), words, _TileWeights()
    for number in range(grid.count):
        if not (bases := bases_of(number)):
            continue
        tile, mantissa = tiles.cut(words, spec, number), spec.dtype.mantissa
        if found := predicted.weights_for(tile, spec.dtype, bases):
            errors, weights[number] = errors if weights else words.copy(), found
            residuals = predictor.residuals(tile, tiles.read_only(found.predict(bases, mantissa)), mantissa)
            changed = tile != bases[0]  # unchanged rows and columns are pruned, so they need no factors
            grid.view(errors, number)[...] = residuals * (changed.any(axis=1)[:, None] & changed.any(axis=0))
    return errors, weights
