"""Code a list of integers in the way that suits it. Each way begins with its number.

packed   all lie within 256 of the least: that, a width of 0, 1, 2, 4 or 8 bits, and a stream of the packed bytes
narrow   the folded values (0, -1, 1, -2, ... as 0, 1, 2, 3, ...) are mostly below 255: those as `numbers`
wide     the planes of the folded values
rising   indices: the gaps between them, in one of the first three ways
sparse   mostly zeros: the count of the others, then their gaps and their values, in the first three ways
"""

from typing import Any

import numpy as np

from gradstore.codecs.streams import Reader, Writer
from gradstore.errors import CorruptError
from gradstore.values.dtypes import Array

PACKED, NARROW, WIDE, RISING, SPARSE = range(5)
SPARSE_SHARE = 1 / 16  # below this, the bit a byte that Huffman coding needs is more than the gaps take
_WIDTHS = (0, 1, 2, 4, 8)
_INT64 = np.dtype("<i8")


def write(body: Writer, values: Array) -> None:
    """`values` are flat, not empty, and fit int64."""
    values = values.view(np.uint8) if values.dtype == bool else values
    if values.dtype == _INT64 and values[0] >= 0 and (values[1:] > values[:-1]).all():
        body.varint(RISING)
        _write_plain(body, _gaps(values))
    elif 0 < (count := np.count_nonzero(values)) < len(values) * SPARSE_SHARE:
        places = np.flatnonzero(values != 0)
        body.varint(SPARSE, int(count))
        _write_plain(body, _gaps(places))
        _write_plain(body, values[places])
    else:
        _write_plain(body, values)


def read(reader: Reader, count: int, dtype: np.dtype[Any]) -> Array:
    way = reader.varint(SPARSE)
    if dtype.kind == "b":
        return _read(reader, way, count, np.dtype(np.uint8)).astype(bool)
    return _read(reader, way, count, dtype)


def _read(reader: Reader, way: int, count: int, dtype: np.dtype[Any]) -> Array:
    if way == RISING:
        return _places(reader, count).astype(dtype, copy=False)
    if way != SPARSE:
        return _read_plain(reader, way, count, dtype)
    values, places = np.zeros(count, dtype), _places(reader, reader.varint(count))
    if not len(places) or places.min() < 0 or places.max() >= count:
        raise CorruptError("a list of integers points outside itself")
    values[places] = _read_plain(reader, reader.varint(WIDE), len(places), dtype)
    return values


def _gaps(places: Array) -> Array:
    gaps = places.copy()
    gaps[1:] -= places[:-1] + 1
    return gaps


def _places(reader: Reader, count: int) -> Array:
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
    folded = values.view(f"<u{values.itemsize}")
    folded = folded.astype(np.min_scalar_type(folded.max()), copy=False)
    is_narrow = np.count_nonzero(folded >= 255) * 4 < len(folded)
    body.varint(NARROW if is_narrow else WIDE, least < 0, folded.itemsize.bit_length() - 1)
    (body.numbers if is_narrow else body.planes)(folded)


def _read_plain(reader: Reader, way: int, count: int, dtype: np.dtype[Any]) -> Array:
    if way == PACKED:
        least, width = (1 - 2 * reader.varint(1)) * reader.varint(1 << 32), reader.varint(8)
        if width not in _WIDTHS:
            raise CorruptError(f"a list of integers has the width {width}")
        values = _unpack(reader.stream(-(-count * width // 8)), width)[:count] if width else np.zeros(count, np.uint8)
        values = values.astype(dtype, copy=False)
        return np.asarray(values + np.array(least).astype(dtype)) if least else values
    is_folded, word = reader.varint(1), np.dtype(f"<u{1 << reader.varint(3)}")
    values = reader.numbers(count, word) if way == NARROW else reader.planes(np.empty(count, word))
    if is_folded:
        values = ((values >> 1) ^ -(values & 1)).view(f"<i{word.itemsize}")
    return values.astype(dtype, copy=False)


def _pack(values: Array, width: int) -> Array:
    """The first value of each byte takes its lowest bits."""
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
