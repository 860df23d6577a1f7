"""`level=max`: code the tiles of a tensor given the product of its factors, and its bases where those pay."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from gradstore.codecs import tiles
from gradstore.codecs.base import Encoded
from gradstore.codecs.lossless import decoding, dictionary, lowrank, predicted, prediction, tile_modes
from gradstore.codecs.lossless.factors import Factors
from gradstore.codecs.lossless.matrix import Matrix
from gradstore.codecs.lossless.pruning import Pruning
from gradstore.codecs.lossless.scales import dead_bits
from gradstore.codecs.lossless.texture import texture
from gradstore.codecs.streams import Writer
from gradstore.values.dtypes import Array, DType, Spec
from gradstore.values.words import contiguous

MIN_CORE_WORDS = 128

_Weights = dict[int, prediction.Weights]


class Factored:
    """`weights` has, for each tile that is predicted from its bases too, how."""

    def __init__(self, spec: Spec, factors: Factors, weights: _Weights) -> None:
        self._dtype, self._grid, self._factors, self._weights = spec.dtype, tiles.grid(spec), factors, weights

    @staticmethod
    def of(matrix: Array, spec: Spec, bases_of: Callable[[int], Sequence[Array]]) -> "Factored | None":
        words = tiles.read_only(contiguous(matrix, spec))
        precision = _precision(words, spec)
        scaled, weights = Matrix(words, spec.dtype, words, precision), _Weights()
        exact_rank = lowrank.exact_rank(scaled)
        if exact_rank is None or precision < lowrank.FINE_PRECISION:  # else the bases would only add their own ranks
            errors, weights = _errors_of_bases(words, spec, bases_of)
            if weights:
                scaled, exact_rank = Matrix(tiles.read_only(errors), spec.dtype, words, precision), None
        factors = lowrank.factorise(scaled, exact_rank)
        return Factored(spec, factors, weights) if factors else None

    @staticmethod
    def from_bytes(data: bytes, spec: Spec) -> "Factored":
        return Factored(spec, Factors.from_bytes(memoryview(data), tiles.grid(spec).size), {})

    def to_bytes(self) -> bytes:
        return self._factors.to_bytes()

    def encode(self, number: int, tile: Array, bases: Sequence[Array]) -> Encoded | None:
        weights, body, whole_bytes = self._weights.get(number) if bases else None, Writer(), tile.nbytes
        bases = bases[: weights.reach] if weights else ()
        live = tile != bases[0] if bases else tile
        count = int(np.count_nonzero(live))
        pruning = Pruning.of(live) if 0 < count < tile.size * 0.99 else None
        if count < MIN_CORE_WORDS:
            return None
        if pruning:
            tile, bases = pruning.gather(tile), [pruning.gather(base) for base in bases]
        ranked = None if bases else _ranked(tile, self._dtype)
        body.put(
            tile_modes.Header(
                tile_modes.DICTIONARY if ranked else tile_modes.PREDICTED, len(bases), bool(pruning), True
            ).to_bytes()
        )
        for part in (pruning, weights, ranked[0] if ranked else None):
            if part:
                part.write(body)
        term = self._term(number, *((pruning.rows, pruning.columns) if pruning else (None, None)))
        guess = weights.predict(bases, self._dtype.mantissa, term) if weights else term.predict(self._dtype)
        if ranked:
            tile, guess = ranked[1], ranked[0].ranked_guess(guess)
        is_coded = predicted.encode(body, tile, self._dtype, guess)
        return Encoded(body.finish()) if is_coded and len(body) < whole_bytes else None

    def decode(self, number: int, chunk: memoryview, bases: Sequence[Array], out: Array) -> None:
        decoding.decode(chunk, self._dtype, bases, out, partial(self._term, number))

    def _term(self, number: int, rows: Array | None, columns: Array | None) -> prediction.Term:
        (top, left), (height, width) = self._grid.corner(number), self._grid.shape(number)
        term = self._factors.term(
            top + (np.arange(height) if rows is None else np.flatnonzero(rows)), slice(left, left + width)
        )
        return term if columns is None or columns.all() else term.only(np.flatnonzero(columns))


def _ranked(tile: Array, dtype: DType) -> tuple[dictionary.Dictionary, Array] | None:
    return dictionary.rank(tile) if dtype.mantissa == 23 and texture(tile, dtype).rescaled else None


def _precision(words: Array, spec: Spec) -> int:
    """The mantissa bits in use: fewer than the dtype's under autocast, also once the gradient has been clipped."""
    if ranked := _ranked(tiles.cut(words, spec, 0), spec.dtype):
        return ranked[0].bits
    return spec.dtype.mantissa - dead_bits(int(np.bitwise_or.reduce(words, axis=None)), spec.dtype.mantissa)


def _errors_of_bases(words: Array, spec: Spec, bases_of: Callable[[int], Sequence[Array]]) -> tuple[Array, _Weights]:
    """What is left for factors to predict, and the weights of the tiles whose bases pay."""
    grid, errors, weights = tiles.grid(spec), words, _Weights()
    for number in range(grid.count):
        if not (bases := bases_of(number)):
            continue
        tile, mantissa = tiles.cut(words, spec, number), spec.dtype.mantissa
        if found := predicted.weights_for(tile, spec.dtype, bases):
            errors, weights[number] = errors if weights else words.copy(), found
            left = prediction.residuals(tile, tiles.read_only(found.predict(bases, mantissa)), mantissa)
            moved = tile != bases[0]  # lines that did not move are pruned, so they need no factors
            grid.view(errors, number)[...] = left * (moved.any(axis=1)[:, None] & moved.any(axis=0))
    return errors, weights
