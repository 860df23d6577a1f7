"""The summary: a fixed-size record of each stored array, which outlives its payload."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gradstore.errors import CorruptError

_RECORD = struct.Struct("<32s3d2Q")

RECORD = np.dtype(
    [("digest", "<u8", 4), ("norm", "<f8"), ("mean", "<f8"), ("max_abs", "<f8"), ("zeros", "<u8"), ("nonfinite", "<u8")]
)
"""The same record, for reading many at once."""


class Summary(NamedTuple):
    """The three floats cover the finite values only, so that one NaN does not hide the rest."""

    digest: bytes
    norm: float
    mean: float
    max_abs: float
    zeros: int
    nonfinite: int


def pack_summaries(summaries: Iterable[Summary]) -> bytes:
    return b"".join(_RECORD.pack(*summary) for summary in summaries)


def checked(data: bytes, count: int) -> bytes:
    """`data`, if it is the summary of `count` arrays."""
    if len(data) != count * _RECORD.size:
        raise CorruptError(f"a summary has {len(data)} bytes for {count} arrays")
    return data


def unpack_summaries(data: bytes, count: int) -> list[Summary]:
    return list(map(Summary._make, _RECORD.iter_unpack(checked(data, count))))
