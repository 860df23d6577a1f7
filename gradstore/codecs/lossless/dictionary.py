"""The dictionary mode, for float32 with few distinct mantissas, such as 16-bit gradients that were clipped or scaled.

Each mantissa is replaced by its *rank*, its index in a sorted table, placed in the top mantissa bits. The ranked floats
have about the same magnitudes and zero low bits, so they compress well. Undoing this takes no float arithmetic.
"""

from typing import NamedTuple

import numpy as np

from gradstore.codecs.streams import Reader, Writer
from gradstore.codecs.tiles import read_only
from gradstore.runtime.jit import kernel, shl, shr
from gradstore.values.dtypes import Array

MAX_BITS = 10
SAMPLE = 1 << 15
_MANTISSA, _EXPONENT = (1 << 23) - 1, 255 << 23
_U32 = np.dtype("<u4")


class Dictionary(NamedTuple):
    mantissas: Array  # the table, whose length is a power of two
    indices: Array  # of the exceptions
    exceptions: Array  # the words whose mantissa is not in the table

    def write(self, body: Writer) -> None:
        body.varint(self.bits, len(self.indices))
        body.planes(self.mantissas)
        body.indices(self.indices)
        body.planes(self.exceptions)

    @staticmethod
    def read(reader: Reader, size: int) -> "Dictionary":
        bits, count = reader.varint(MAX_BITS), reader.varint(size)
        mantissas = reader.planes(np.empty(1 << bits, _U32))
        indices = reader.indices(count, size)
        return Dictionary(mantissas, indices, reader.planes(np.empty(count, _U32)))

    @property
    def bits(self) -> int:
        return len(self.mantissas).bit_length() - 1

    def rank_prediction(self, words: Array) -> Array:
        """Turn a prediction of the tile into one of the ranked tile: each mantissa becomes its nearest rank."""
        mantissas = self.mantissas.astype(np.int64)
        borders = np.sort(mantissas + np.append(mantissas[1:], mantissas[0] + (1 << 23)))
        ranks = np.searchsorted(borders, (np.arange(1 << 12) << 12) + (1 << 11), "right") << 23 - self.bits
        return np.asarray((words >> 23 << 23) + ranks.astype(_U32).take(words >> 11 & 0xFFF))

    def unrank(self, ranked: Array) -> None:
        _unrank(ranked.reshape(-1), self.mantissas, 23 - self.bits)
        ranked.reshape(-1)[self.indices] = self.exceptions


def rank(tile: Array) -> tuple[Dictionary, Array] | None:
    """Return the tile's dictionary and the ranked tile, or None if too many words would be exceptions."""
    words = tile.reshape(-1)
    sample = words[:: len(words) // SAMPLE | 1]
    found, counts = np.unique(sample[sample & _EXPONENT != 0] & _MANTISSA, return_counts=True)
    if not len(found):
        return None
    by_count = np.argsort(-counts, kind="stable")
    covered = np.cumsum(counts[by_count]) / counts.sum()
    missed = [1 - covered[min(1 << bits, len(covered)) - 1] for bits in range(MAX_BITS + 1)]
    bits = min(range(MAX_BITS + 1), key=lambda bits: bits + 32 * missed[bits])
    if missed[bits] > 0.4:
        return None
    mantissas = np.pad(common := np.sort(found[by_count[: 1 << bits]]), (0, (1 << bits) - len(common)), "edge")
    ranked, is_exception = np.empty_like(tile), np.empty(len(words), bool)
    _rank(words, mantissas, 23 - bits, ranked.reshape(-1), is_exception)
    indices = np.flatnonzero(is_exception)
    return Dictionary(mantissas, indices, words[indices]), read_only(ranked)


@kernel
def _rank(words: Array, mantissas: Array, shift: int, ranked: Array, is_exception: Array) -> None:
    """Ranks are looked up by the top 14 mantissa bits. If two mantissas share those, one becomes an exception."""
    ranks = np.zeros(1 << 14, np.uint16)
    for number in range(len(mantissas) - 1, -1, -1):
        ranks[shr(mantissas[number], 9)] = number
    for i in range(len(words)):
        mantissa, is_normal = np.uint32(words[i] & _MANTISSA), words[i] & _EXPONENT != 0
        found = np.uint32(ranks[shr(mantissa, 9)] if is_normal else 0)
        ranked[i] = words[i] - mantissa + shl(found, shift)
        is_exception[i] = mantissa != (mantissas[found] if is_normal else 0)


@kernel
def _unrank(words: Array, mantissas: Array, shift: int) -> None:
    for i in range(len(words)):
        mantissa = np.uint32(words[i] & _MANTISSA)
        if words[i] & _EXPONENT:
            words[i] += mantissas[shr(mantissa, shift)] - mantissa
