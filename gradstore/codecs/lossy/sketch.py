import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from gradstore.codecs.base import FloatRange, IntRange
from gradstore.codecs.lossy.base import Hints, LossyCodec, Parts, Seed, Shape, part, share_of, splitmix
from gradstore.codecs.lossy.floats import saturated
from gradstore.errors import CorruptError
from gradstore.values.dtypes import Array

MAX_ROWS = 15
STRIP = 1 << 15


@dataclass(frozen=True, kw_only=True)
class Sketch(LossyCodec):
    """A count sketch (Charikar et al., 2002) with `ratio` cells per value, decoded by the median over its `rows`.

    Example: `"sketch:ratio=0.1"`. Parts: `seed` and `table`. For a fixed seed, the table is linear in the tensor.
    """

    ratio: Annotated[float, FloatRange(1)] = 0.1
    rows: Annotated[int, IntRange(1, MAX_ROWS)] = 5
    seed: Seed = None

    id = "sketch"

    def compress(self, values: Array, hints: Hints) -> Parts:
        flat, cells = values.reshape(-1), share_of(values.size, self.ratio)
        rows = min(self.rows, cells)
        table = np.empty((rows, columns := cells // rows), values.dtype)
        for row in range(rows):  # an even slot adds to its column, and the odd one after it subtracts
            totals = np.bincount(splitmix(hints.seed, row * len(flat), len(flat), 2 * columns), flat, 2 * columns)
            table[row] = saturated(totals)[::2] - totals[1::2]
        return {"seed": np.array(hints.seed, np.uint64), "table": saturated(table)}

    @staticmethod
    def decompress(parts: Parts, shape: Shape) -> Array:
        seed, table, size = int(part(parts, "seed", "u", ())), part(parts, "table", "f", (None, None)), math.prod(shape)
        if not table.size or len(table) > MAX_ROWS:
            raise CorruptError(f"a sketch payload's table has the shape {table.shape}")
        slots, values = np.stack([table, -table], axis=2).reshape(len(table), -1), np.empty(size, table.dtype)
        for start in range(0, size, STRIP):
            count = min(STRIP, size - start)
            estimates = [row.take(splitmix(seed, i * size + start, count, len(row))) for i, row in enumerate(slots)]
            values[start : start + count] = _median(estimates)
        return values


def _median(rows: list[Array]) -> Array:
    """The element-wise median, by a sorting network, which is far faster than sorting many short columns."""
    for round_ in range(len(rows)):
        for at in range(round_ % 2, len(rows) - 1, 2):
            rows[at : at + 2] = np.minimum(*rows[at : at + 2]), np.maximum(*rows[at : at + 2])
    middle = len(rows) // 2
    median = rows[middle] if len(rows) % 2 else rows[middle - 1] / 2 + rows[middle] / 2
    return np.asarray(median + 0.0)  # turns -0.0 into 0.0, since processors order the two differently
