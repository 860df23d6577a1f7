"""The stored form of a lossy tensor, and how it is decoded.

A payload holds flags and two lists of parts: the *frame* (the gain, and the values that are kept exactly) and the
codec's own parts. Integer parts are bit-packed and entropy-coded; float parts go through `lossless`.
"""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Self

import numpy as np

from gradstore.codecs import integers, tiles
from gradstore.codecs.lossless import Lossless
from gradstore.codecs.lossy import floats
from gradstore.codecs.lossy.base import BASE, LossyCodec, Parts, Shape, Sparse, part
from gradstore.codecs.raw import RAW
from gradstore.codecs.streams import Reader, Writer
from gradstore.errors import CorruptError, InvalidInputError, parsing
from gradstore.runtime.floats import ieee_floats
from gradstore.values.dtypes import DTYPES, Array, Spec, from_numpy
from gradstore.values.forms import MAX_DIMENSIONS
from gradstore.values.words import flat_words, from_words

ALONE, ADDED, GIVEN = range(3)
"""How the base is used: not at all, added to the codec's output, or passed to the codec as a part."""

NO_INDICES = np.zeros(0, np.int64)
MAX_PARTS = 64
MAX_NAME_BYTES = 64
PLAIN_BYTES = 32  # a part of up to this size is written uncompressed
NEGLIGIBLE_SHARE = 1 / 32  # a float part below this share of all parts stays raw: compressing it would only cost time
_INTEGERS = {"bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"}
_LOSSLESS = Lossless()


@dataclass(frozen=True)
class Payload:
    codec: type[LossyCodec]
    spec: Spec
    parts: Parts
    base_use: int = ALONE
    gain: float = 1.0  # multiplies the codec's output
    kept_indices: Array = field(default_factory=NO_INDICES.copy)  # of the values that are kept exactly; increasing
    kept: Array = field(default_factory=NO_INDICES.copy)  # the words of those values
    is_cut: bool = False  # whether the codec received a flat vector without those values

    @property
    def shape(self) -> Shape:
        """The shape of the array that the codec received."""
        return (math.prod(self.spec.shape) - len(self.kept_indices),) if self.is_cut else self.spec.shape

    @property
    def needs_base(self) -> bool:
        return self.base_use != ALONE

    def to_bytes(self) -> bytes:
        body, size = Writer(), math.prod(self.spec.shape)
        frame = {"gain": np.array(self.gain)} if self.gain != 1 else {}
        if len(self.kept_indices):
            frame |= {"places": self.kept_indices, "kept": self.kept.view(self.spec.dtype.numpy)}
        body.varint(self.base_use << 1 | self.is_cut)
        write_parts(body, frame, size)
        write_parts(body, self.parts, size)
        return body.finish()

    @classmethod
    def from_bytes(cls, codec: type[LossyCodec], spec: Spec, data: bytes | memoryview) -> Self:
        if spec.dtype.name not in floats.LARGEST or not spec.nbytes:
            raise CorruptError(f"an array of {spec} cannot have the codec {codec.id}")
        reader, size = Reader(memoryview(data)), math.prod(spec.shape)
        flags, frame, parts = reader.varint(GIVEN << 1 | 1), read_parts(reader, size), read_parts(reader, size)
        reader.finish()
        gain = float(part(frame, "gain", "f", ())) if "gain" in frame else 1.0
        indices = kept = NO_INDICES
        if "places" in frame:
            indices = part(frame, "places", "i", (None,))
            kept = part(frame, "kept", "fV", indices.shape)
            if kept.dtype != spec.dtype.numpy or not _are_valid_indices(indices, size):
                raise CorruptError("the exact values in a lossy payload have invalid indices or the wrong dtype")
        return cls(codec, spec, parts, flags >> 1, gain, indices, kept.view(spec.dtype.word), bool(flags & 1))

    def output(self, base: Array | None) -> Array | Sparse:
        """Run the codec's `decompress`. The result is flat, and indexed like the tensor. `base` holds flat words."""
        parts, size = self.parts, math.prod(self.spec.shape)
        if self.base_use == GIVEN and base is not None:
            values = floats.widen(base, self.spec.dtype)
            parts = {**parts, BASE: np.where(np.isfinite(values), values, 0).reshape(self.spec.shape)}
        result = self.codec.decompress(parts, self.shape)
        if isinstance(result, Sparse) and not self.is_cut:
            indices = np.asarray(result.indices)
            if not _are_valid_indices(indices, size) or np.shape(result.values) != indices.shape:
                raise ValueError("a Sparse result needs increasing indices within the tensor, and a value for each")
            return Sparse(indices, np.asarray(result.values))
        values = dense(result, math.prod(self.shape))
        if not self.is_cut:
            return values
        return np.insert(values, self.kept_indices - np.arange(len(self.kept_indices)), 0)

    def apply(self, output: Array | Sparse, base: Array | None, in_place: bool = False) -> Array:
        """Turn `output` into the tensor's flat words. This may overwrite `output` and, with `in_place`, `base`."""
        dtype, addend = self.spec.dtype, base if self.base_use == ADDED else None
        where, values = output if isinstance(output, Sparse) else (slice(None), output)
        if self.gain != 1:
            values = values * np.float64(self.gain)
        may_overwrite = values.flags.writeable and not any(
            np.may_share_memory(values, each) for each in self.parts.values()
        )
        may_overwrite &= str(self.codec.__module__).startswith(f"{__package__}.")  # a user's codec may reuse its array
        values = values.astype(floats.working_type(dtype), order="C", copy=not may_overwrite)
        if addend is not None:
            values += floats.widen(addend[where], dtype)
        words = changed = floats.narrow(values, dtype)
        if isinstance(output, Sparse):
            size = math.prod(self.spec.shape)
            words = np.zeros(size, dtype.word) if addend is None else addend if in_place else addend.copy()
            words[where] = changed
        if len(self.kept_indices):
            words[self.kept_indices] = self.kept
        return words

    def decode(self, base: Array | None, in_place: bool = False) -> Array:
        if self.needs_base and base is None:
            raise CorruptError("a lossy payload needs a base that its payload entry lacks")
        with ieee_floats(), np.errstate(all="ignore"), parsing("a payload of", self.codec.id):
            return self.apply(self.output(base), base, in_place)


def max_payload_bytes(spec: Spec) -> int:
    """An upper bound: two lists of parts at their largest, plus a margin for encodings that expand."""
    return 3 * _max_parts_bytes(math.prod(spec.shape))


def _are_valid_indices(indices: Array, size: int) -> bool:
    return not len(indices) or bool(indices[0] >= 0 and indices[-1] < size and (indices[1:] > indices[:-1]).all())


def dense(output: Array | Sparse, size: int) -> Array:
    if not isinstance(output, Sparse):
        return np.asarray(output).reshape(size)
    values = np.zeros(size, np.asarray(output.values).dtype)
    values[output.indices] = output.values
    return values


def _max_parts_bytes(size: int) -> int:
    """The limit on the decoded size of the parts of a tensor with `size` values."""
    return 32 * size + (1 << 20)


def write_parts(body: Writer, parts: Parts, size: int) -> None:
    total = sum(array.nbytes for array in parts.values())
    if len(parts) > MAX_PARTS or total > _max_parts_bytes(size):
        raise InvalidInputError(f"compress returned more than {MAX_PARTS} parts, or parts far larger than the tensor")
    body.varint(len(parts))
    for name, array in parts.items():
        spec, header = _part_header(name, array.dtype, array.shape)
        body.put(header)
        words = flat_words(array, spec)
        if array.nbytes <= PLAIN_BYTES:
            body.array(words)
        elif spec.dtype.name in _INTEGERS:
            integers.write(body, words.view(spec.dtype.numpy))
        else:  # `lossless` can decode raw chunks too
            for chunk in (RAW if array.nbytes < total * NEGLIGIBLE_SHARE else _LOSSLESS).encode_array(words, spec):
                body.sized(chunk)


@lru_cache(1024)
def _part_header(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> tuple[Spec, bytes]:
    if not isinstance(name, str) or not name.isidentifier() or len(name.encode()) > MAX_NAME_BYTES:
        raise InvalidInputError(f"{name!r:.80} cannot name a part: use a short identifier")
    spec, header = Spec(from_numpy(dtype), shape), Writer()
    header.sized(name.encode())
    header.sized(spec.dtype.name.encode())
    header.varint(len(shape), *shape)
    return spec, header.finish()


def read_parts(reader: Reader, size: int) -> dict[str, Array]:
    parts, limit = {}, _max_parts_bytes(size)
    for _ in range(reader.varint(MAX_PARTS)):
        name, kind = (bytes(reader.sized(MAX_NAME_BYTES)).decode(errors="replace") for _ in range(2))
        shape = tuple(reader.varint(limit) for _ in range(reader.varint(MAX_DIMENSIONS)))
        if kind not in DTYPES or math.prod(filter(None, shape)) * DTYPES[kind].itemsize > limit:
            raise CorruptError(f"the part {name!r} of a lossy payload has an unknown dtype, or is too large")
        spec = Spec(DTYPES[kind], shape)
        limit -= spec.nbytes
        if spec.nbytes <= PLAIN_BYTES:
            parts[name] = reader.array(math.prod(shape), spec.dtype.numpy).reshape(shape).copy()
        elif kind in _INTEGERS:
            parts[name] = integers.read(reader, math.prod(shape), spec.dtype.numpy).reshape(shape)
        else:
            chunks = [reader.sized(tiles.TILE_BYTES) for _ in range(tiles.grid(spec).count)]
            parts[name] = from_words(_LOSSLESS.decode_array(chunks, spec), spec)
    return parts
