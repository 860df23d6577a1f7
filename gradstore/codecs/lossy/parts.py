"""Parts to bytes and back. Integers are bit-packed and entropy-coded; floats go through `lossless`."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from gradstore.codecs import integers, tiles
from gradstore.codecs.exact import exact_chunks, exact_words
from gradstore.codecs.lossless import Lossless
from gradstore.codecs.lossy.base import Parts
from gradstore.codecs.raw import Raw
from gradstore.codecs.streams import Reader, Writer
from gradstore.errors import CorruptError, InvalidInputError
from gradstore.values.dtypes import DTYPES, Array, Spec, from_numpy
from gradstore.values.forms import MAX_DIMENSIONS
from gradstore.values.words import flat_words, from_words

MAX_PARTS = 64
MAX_NAME_BYTES = 64
PLAIN_BYTES = 32  # a part this small is written as it is
SLIGHT_SHARE = 1 / 32  # of all parts; coding a smaller one takes much of the time and saves almost nothing
_INTEGERS = {"bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"}


def room_for_parts(size: int) -> int:
    """How many bytes the parts of a tensor of `size` values may unpack to."""
    return 32 * size + (1 << 20)


def write_parts(body: Writer, parts: Parts, size: int) -> None:
    total = sum(array.nbytes for array in parts.values())
    if len(parts) > MAX_PARTS or total > room_for_parts(size):
        raise InvalidInputError(f"it made more than {MAX_PARTS} parts, or parts far larger than the tensor")
    body.varint(len(parts))
    for name, array in parts.items():
        spec, header = _describe(name, array.dtype, array.shape)
        body.put(header)
        words = flat_words(array, spec)
        if array.nbytes <= PLAIN_BYTES:
            body.array(words)
        elif spec.dtype.name in _INTEGERS:
            integers.write(body, words.view(spec.dtype.numpy))
        else:  # raw chunks are lossless ones too
            for chunk in exact_chunks(words, spec, Raw() if array.nbytes < total * SLIGHT_SHARE else Lossless()):
                body.sized(chunk)


@lru_cache(1024)
def _describe(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> tuple[Spec, bytes]:
    if not isinstance(name, str) or not name.isidentifier() or len(name.encode()) > MAX_NAME_BYTES:
        raise InvalidInputError(f"{name!r:.80} cannot name a part: use a short identifier")
    spec, header = Spec(from_numpy(dtype), shape), Writer()
    header.sized(name.encode())
    header.sized(spec.dtype.name.encode())
    header.varint(len(shape), *shape)
    return spec, header.finish()


def read_parts(reader: Reader, size: int) -> dict[str, Array]:
    parts, room = {}, room_for_parts(size)
    for _ in range(reader.varint(MAX_PARTS)):
        name, kind = (bytes(reader.sized(MAX_NAME_BYTES)).decode(errors="replace") for _ in range(2))
        shape = tuple(reader.varint(room) for _ in range(reader.varint(MAX_DIMENSIONS)))
        if kind not in DTYPES or math.prod(filter(None, shape)) * DTYPES[kind].itemsize > room:
            raise CorruptError(f"its part {name!r} has an unknown dtype, or is too large")
        spec = Spec(DTYPES[kind], shape)
        room -= spec.nbytes
        if spec.nbytes <= PLAIN_BYTES:
            parts[name] = reader.array(math.prod(shape), spec.dtype.numpy).reshape(shape).copy()
        elif kind in _INTEGERS:
            parts[name] = integers.read(reader, math.prod(shape), spec.dtype.numpy).reshape(shape)
        else:
            chunks = [reader.sized(tiles.TILE_BYTES) for _ in range(tiles.grid(spec).count)]
            parts[name] = from_words(exact_words(chunks, spec), spec)
    return parts
