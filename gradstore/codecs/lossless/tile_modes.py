"""The ways to code a tile, and the byte that tells them apart.

A chunk as long as its tile is raw. Any other begins with one byte: the mode in bits 0-2, the number of bases
in bits 3-4, in bit 5 whether the tile was pruned, and in bit 6 whether the tensor's factors help to predict it.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from gradstore.errors import CorruptError
from gradstore.values.dtypes import DTYPES, Array

if TYPE_CHECKING:
    from gradstore.codecs.lossless.prediction import Term

SAME = 0  # equal to the base, or without one all zero bits
BYTES, PLANES, SCALED, SPARSE, PREDICTED, HALVES, DICTIONARY = range(1, 8)
NAMES = ("same", "bytes", "planes", "scaled", "sparse", "predicted", "halves", "dictionary")

REACHES = {SAME: (0, 1), SPARSE: (1,), PREDICTED: (1, 2)}
HALF_TYPES = ((16, DTYPES["bfloat16"]), (0, DTYPES["uint16"]))

TermAt = Callable[[Array | None, Array | None], "Term"]
"""The term of a tensor's factors for one tile: at the rows and columns of two masks, or at all."""


class Header(NamedTuple):
    mode: int
    reach: int = 0
    pruned: bool = False
    factored: bool = False

    def to_bytes(self) -> bytes:
        return bytes([self.mode | self.reach << 3 | self.pruned << 5 | self.factored << 6])


_HEADERS = {
    header.to_bytes(): header
    for pruned in (False, True)
    for header in (
        *(Header(mode, reach, pruned) for mode in range(8) for reach in REACHES.get(mode, (0,))),
        *(Header(PREDICTED, reach, pruned, True) for reach in range(3)),
        Header(DICTIONARY, 0, pruned, True),
    )
}


def header(chunk: memoryview) -> Header:
    if not (found := _HEADERS.get(bytes(chunk[:1]))):
        raise CorruptError("a lossless chunk does not begin with a known mode")
    return found
