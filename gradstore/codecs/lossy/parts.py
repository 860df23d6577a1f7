"""Parts to bytes and back. Integers are bit-packed and entropy-coded; floats go through `lossless`."""

import math

from gradstore.codecs import tiles
from gradstore.codecs.exact import exact_chunks, exact_words
from gradstore.codecs.lossy import integers
from gradstore.codecs.lossy.base import Parts
from gradstore.codecs.streams import Reader, Writer
from gradstore.errors import CorruptError, InvalidInputError
from gradstore.values.dtypes import DTYPES, Array, Spec, from_numpy
from gradstore.values.forms import MAX_DIMENSIONS
from gradstore.values.words import flat_words, from_words

MAX_PARTS = 64
MAX_NAME_BYTES = 64
_INTEGERS = {"bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"}


def _room(size: int) -> int:
    """How many bytes the parts of a tensor of `size` values may unpack to."""
    return 32 * size + (1 << 20)


def write_parts(body: Writer, parts: Parts, size: int) -> None:
    if len(parts) > MAX_PARTS or sum(array.nbytes for array in parts.values()) > _room(size):
        raise InvalidInputError(f"it made more than {MAX_PARTS} parts, or parts far larger than the tensor")
    body.varint(len(parts))
    for name, array in parts.items():
        if not isinstance(name, str) or not name.isidentifier() or len(name.encode()) > MAX_NAME_BYTES:
            raise InvalidInputError(f"{name!r:.80} cannot name a part: use a short identifier")
        spec = Spec(from_numpy(array.dtype), array.shape)
        for text in (name.encode(), spec.dtype.name.encode()):
            body.sized(text)
        body.varint(array.ndim, *array.shape)
        if spec.dtype.name not in _INTEGERS:
            for chunk in exact_chunks(flat_words(array, spec), spec):
                body.sized(chunk)
        elif array.size:
            integers.write(body, array.astype(spec.dtype.numpy, copy=False).reshape(-1))


def read_parts(reader: Reader, size: int) -> dict[str, Array]:
    parts, room = {}, _room(size)
    for _ in range(reader.varint(MAX_PARTS)):
        name, kind = (bytes(reader.sized(MAX_NAME_BYTES)).decode(errors="replace") for _ in range(2))
        shape = tuple(reader.varint(room) for _ in range(reader.varint(MAX_DIMENSIONS)))
        if kind not in DTYPES or math.prod(filter(None, shape)) * DTYPES[kind].itemsize > room:
            raise CorruptError(f"its part {name!r} has an unknown dtype, or is too large")
        spec = Spec(DTYPES[kind], shape)
        room -= spec.nbytes
        if kind in _INTEGERS and spec.nbytes:
            parts[name] = integers.read(reader, math.prod(shape), spec.dtype.numpy).reshape(shape)
        else:
            chunks = [reader.sized(tiles.TILE_BYTES) for _ in range(tiles.grid(spec).count)]
            parts[name] = from_words(exact_words(chunks, spec), spec)
    return parts
