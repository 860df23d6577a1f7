"""The sparse mode: where words differ from the base's, and by how much. Works for words of any type."""

import numpy as np

from gradstore.codecs.streams import Reader, Writer
from gradstore.values.dtypes import Array


def encode(body: Writer, tile: Array, base: Array) -> None:
    """The count, the gaps between the positions, and the differences -1, +1, -2, ... as 0, 1, 2, ..."""
    words, before = tile.reshape(-1), base.reshape(-1)
    positions = np.flatnonzero(words != before)
    steps = words[positions] - before[positions]
    body.varint(len(positions))
    body.places(positions)
    body.numbers(((steps << 1) ^ -(steps >> 8 * words.itemsize - 1)) - 1)


def decode(reader: Reader, base: Array, out: Array) -> None:
    count = reader.varint(out.size)
    positions = reader.places(count, out.size)
    folded = reader.numbers(count, out.dtype) + 1
    out[...] = base
    out.reshape(-1)[positions] += (folded >> 1) ^ -(folded & 1)
