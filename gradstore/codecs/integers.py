"""Encode a list of integers with the method that suits it. A varint gives the method, and its data follows.

PACKED   All values are within 255 of the minimum: the minimum, a width of 0, 1, 2, 4 or 8 bits, the packed offsets.
NARROW   Most zigzag-coded values (0, -1, 1, -2, ... become 0, 1, 2, 3, ...) are below 255: `Writer.numbers`.
WIDE     The byte planes of the zigzag-coded values.
RISING   Increasing indices: the gaps between them, by one of the first three methods.
SPARSE   Mostly zeros: the count of non-zero values, then their gaps and values, by the first three methods.
"""

from typing import Any

import numpy as np

from gradstore.codecs.streams import Reader, Writer
from gradstore.errors import CorruptError
from gradstore.values.dtypes import Array

PACKED, NARROW, WIDE, RISING, SPARSE = range(5)
SPARSE_SHARE = 1 / 16  # with fewer non-zero values, gaps beat Huffman coding's minimum of one bit per value
_WIDTHS = (0, 1, 2, 4, 8)
_INT64 = np.dtype("<i8")


def write(body: Writer, values: Array) -> None:
    """`values` must be flat and non-empty, and fit in int64."""
    values = values.view(np.uint8) if values.dtype == bool else values
    if values.dtype == _INT64 and values[0] >= 0 and (values[1:] > values[:-1]).all():
        body.varint(RISING)
        _write_plain(body, _gaps(values))
    elif 0 < (count := np.count_nonzero(values)) < len(values) * SPARSE_SHARE:
        indices = np.flatnonzero(values != 0)
        body.varint(SPARSE, int(count))
        _write_plain(body, _gaps(indices))
        _write_plain(body, values[indices])
    else:
        _write_plain(body, values)


def read(reader: Reader, count: int, dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "b":
        return read(reader, count, np.dtype(np.uint8)).astype(bool)
    if (method := reader.varint(SPARSE)) == RISING:
        return _read_indices(reader, count).astype(dtype, copy=False)
    if method != SPARSE:
        return _read_plain(reader, method, count, dtype)
    values, indices = np.zeros(count, dtype), _read_indices(reader, reader.varint(count))
    if not len(indices) or indices.min() < 0 or indices.max() >= count:
        raise CorruptError("a sparse list of integers has an index out of range")
    values[indices] = _read_plain(reader, reader.varint(WIDE), len(indices), dtype)
    return values


def _gaps(indices: Array) -> Array:
    gaps = indices.copy()
    gaps[1:] -= indices[:-1] + 1
    return gaps


def _read_indices(reader: Reader, count: int) -> Array:
    return np.asarray(np.cumsum(_read_plain(reader, reader.varint(WIDE), count, _INT64) + 1) - 1)


def _write_plain(body: Writer, values: Array) -> None:
    least, most = int(values.min()), int(values.max())
    if most - least < 256 and abs(least) < 1 << 32:
        width = next(width for width in _WIDTHS if most - least < 1 << width)
        body.varint(PACKED, least < 0, abs(least), width)
        if width:
            low_bytes = values.astype(np.uint8, copy=False)
            body.stream(_pack(low_bytes - np.uint8(least & 0xFF) if least else low_bytes, width))
        return
    if least < 0:
        values = values.astype(np.result_type(values.dtype, np.int32), copy=False)
        values = (values << 1) ^ (values >> 8 * values.itemsize - 1)
    zigzag = values.view(f"<u{values.itemsize}")
    zigzag = zigzag.astype(np.min_scalar_type(zigzag.max()), copy=False)
    is_narrow = np.count_nonzero(zigzag >= 255) * 4 < len(zigzag)
    body.varint(NARROW if is_narrow else WIDE, least < 0, zigzag.itemsize.bit_length() - 1)
    (body.numbers if is_narrow else body.planes)(zigzag)


def _read_plain(reader: Reader, method: int, count: int, dtype: np.dtype[Any]) -> Array:
    if method == PACKED:
        least, width = (1 - 2 * reader.varint(1)) * reader.varint(1 << 32), reader.varint(8)
        if width not in _WIDTHS:
            raise CorruptError(f"a list of integers has the width {width}")
        values = _unpack(reader.stream(-(-count * width // 8)), width)[:count] if width else np.zeros(count, np.uint8)
        values = values.astype(dtype, copy=False)
        return np.asarray(values + np.array(least).astype(dtype)) if least else values
    is_zigzag, word = reader.varint(1), np.dtype(f"<u{1 << reader.varint(3)}")
    values = reader.numbers(count, word) if method == NARROW else reader.planes(np.empty(count, word))
    if is_zigzag:
        values = ((values >> 1) ^ -(values & 1)).view(f"<i{word.itemsize}")
    return values.astype(dtype, copy=False)


def _pack(values: Array, width: int) -> Array:
    """Pack `width`-bit values into bytes. The first value in each byte takes the lowest bits."""
    if width in (1, 8):
        return values if width == 8 else np.packbits(values, bitorder="little")
    group = 8 // width
    words = (np.pad(values, (0, -len(values) % group)) if len(values) % group else values).view(f"<u{group}")
    words = words | words >> 8 - width
    if group == 4:
        words |= words >> 12
    return np.asarray(words, np.uint8)


def _unpack(packed: Array, width: int) -> Array:
    if width == 8:
        return packed
    table = np.arange(256, dtype=np.uint8)[:, None] >> np.arange(0, 8, width, dtype=np.uint8) & (1 << width) - 1
    return table.view(f"<u{8 // width}")[:, 0].take(packed).view(np.uint8)
