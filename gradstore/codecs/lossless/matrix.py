"""A tensor as the search for factors sees it: its live lines, divided by row and column scales."""

import numpy as np

from gradstore.codecs.lossless.factors import MAX_RANK, levels_of, scales_of
from gradstore.codecs.lossless.prediction import widen
from gradstore.codecs.lossless.probes import positions
from gradstore.runtime.jit import Constant, constant, kernel, summing_kernel
from gradstore.values.dtypes import Array, DType

_EXPONENT_BITS = {23: 8, 7: 8, 10: 5}


class Matrix:
    """The lines of a matrix of words that are not all zero, scaled. Its *long* side is the one with more of them."""

    def __init__(self, words: Array, dtype: DType, coded: Array, precision: int) -> None:
        """`coded` are the words that will be coded: `words` themselves, or the tensor that those are the errors of.

        `precision` is how many of their mantissa bits are in use.
        """
        self._words, self._dtype, self._coded, self.precision = words, dtype, coded, precision
        rows, columns = _scales(words, constant(dtype.mantissa))
        self.levels = [levels_of(rows), levels_of(columns)]
        self._live = [np.flatnonzero(levels) for levels in self.levels]
        self.long = int(len(self._live[1]) > len(self._live[0]))
        self.length, self.width = len(self._live[self.long]), len(self._live[1 - self.long])

    def lines(self, chosen: Array | slice, kind: type, across: Array | slice = slice(None)) -> Array:
        """Some lines of the long side, as rows."""
        picks = (across, chosen) if self.long else (chosen, across)
        rows, columns = (live[pick] for live, pick in zip(self._live, picks, strict=True))
        inverses = 1 / scales_of(self.levels[0][rows]), 1 / scales_of(self.levels[1][columns])
        out: Array = np.empty((len(rows), len(columns)), kind)
        _fill(self._words, constant(self._dtype.mantissa), rows, columns, *inverses, out)
        return out.T if self.long else out

    def spacings(self) -> Array:
        """At a sample of places, how far apart floats lie, in scaled units; infinite where a zero costs no bits."""
        places = np.divmod(positions(self.length * self.width, 512), len(self._live[1]))
        rows, columns = (live[at] for live, at in zip(self._live, places, strict=True))
        mantissa, words = self._dtype.mantissa, self._coded[rows, columns].astype(np.int64)
        span = 1 << _EXPONENT_BITS[mantissa]
        powers = np.maximum(words >> mantissa & span - 1, 1) - (span // 2 - 1) - self.precision
        spacings = 2.0**powers / scales_of(self.levels[0][rows]) / scales_of(self.levels[1][columns])
        return np.where(words & (span << mantissa) - 1, spacings, np.inf)

    @property
    def most_rank(self) -> int:
        """Beyond this, the factors have more numbers than the matrix."""
        return min(self.length * self.width // max(self.length + self.width, 1), MAX_RANK)


@summing_kernel
def _scales(words: Array, mantissa: Constant) -> tuple[Array, Array]:
    """The root mean square of each row, and of each column once the rows have been divided by theirs."""
    rows, columns, row = np.zeros(words.shape[0]), np.zeros(words.shape[1]), np.empty(words.shape[1])
    for i in range(len(rows)):
        total = 0.0
        for j in range(len(row)):
            value = np.float64(widen(np.uint32(words[i, j]), len(mantissa)))
            row[j] = value * value
            total += value * value
        rows[i], inverse = total / len(row), len(row) / total if total else 0.0
        for j in range(len(row)):
            columns[j] += row[j] * inverse
    return np.sqrt(rows), np.sqrt(columns / max((rows > 0).sum(), 1))


@kernel
def _fill(
    words: Array, mantissa: Constant, rows: Array, columns: Array, down: Array, across: Array, out: Array
) -> None:
    is_run, picked = columns[-1] - columns[0] + 1 == len(columns), np.empty(len(columns), words.dtype)
    for i in range(len(rows)):
        line, scale = words[rows[i], columns[0] :], down[i]
        if is_run:
            for j in range(len(picked)):
                picked[j] = line[j]
        else:
            for j in range(len(picked)):
                picked[j] = line[np.uint64(columns[j] - columns[0])]
        for j in range(len(picked)):
            out[i, j] = np.float64(widen(np.uint32(picked[j]), len(mantissa))) * (scale * across[j])
