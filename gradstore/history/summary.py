"""The summary: a fixed-size record of each stored array, which outlives its payload."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from gradstore.errors import CorruptError

_RECORD = struct.Struct("<32s3d2Q")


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


def unpack_summaries(data: bytes, count: int) -> list[Summary]:
    if len(data) != count * _RECORD.size:
        raise CorruptError(f"a summary has {len(data)} bytes for {count} arrays")
    return list(map(Summary._make, _RECORD.iter_unpack(data)))
