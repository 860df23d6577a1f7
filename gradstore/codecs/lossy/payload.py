"""A lossy tensor's payload: its codec's parts, and the frame around them. This is the whole of decoding."""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from gradstore.codecs.lossy import floats
from gradstore.codecs.lossy.base import BASE, LossyCodec, Parts, Shape, Sparse, part
from gradstore.codecs.lossy.parts import read_parts, room_for_parts, write_parts
from gradstore.codecs.streams import Reader, Writer
from gradstore.errors import CorruptError, parsing
from gradstore.runtime.floats import ieee_floats
from gradstore.values.dtypes import Array, Spec

ALONE, ADDED, GIVEN = range(3)
"""What becomes of the base: nothing; the codec's output is added to it; or the codec is given it as a part."""

NO_PLACES = np.zeros(0, np.int64)


@dataclass(frozen=True)
class Payload:
    codec: type[LossyCodec]
    spec: Spec
    parts: Parts
    base_use: int = ALONE
    gain: float = 1.0
    """What the codec's output is multiplied by."""
    places: Array = field(default_factory=NO_PLACES.copy)
    """Where a value is kept exactly, rising."""
    kept: Array = field(default_factory=NO_PLACES.copy)
    """The words there."""
    is_cut: bool = False
    """Whether the codec saw a flat vector without those places."""

    @property
    def shape(self) -> Shape:
        """Of what the codec saw."""
        return (math.prod(self.spec.shape) - len(self.places),) if self.is_cut else self.spec.shape

    @property
    def needs_base(self) -> bool:
        return self.base_use != ALONE

    def to_bytes(self) -> bytes:
        body, size = Writer(), math.prod(self.spec.shape)
        frame = {"gain": np.array(self.gain)} if self.gain != 1 else {}
        if len(self.places):
            frame |= {"places": self.places, "kept": self.kept.view(self.spec.dtype.numpy)}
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
        places = kept = NO_PLACES
        if "places" in frame:
            places = part(frame, "places", "i", (None,))
            kept = part(frame, "kept", "fV", places.shape)
            if kept.dtype != spec.dtype.numpy or not _rise_within(places, size):
                raise CorruptError("the values that it keeps exactly are out of place, or of another dtype")
        return cls(codec, spec, parts, flags >> 1, gain, places, kept.view(spec.dtype.word), bool(flags & 1))

    def output(self, base: Array | None) -> Array | Sparse:
        """The codec's own result, flat and at the tensor's places. `base` is flat words."""
        parts, size = self.parts, math.prod(self.spec.shape)
        if self.base_use == GIVEN and base is not None:
            values = floats.widen(base, self.spec.dtype)
            parts = {**parts, BASE: np.where(np.isfinite(values), values, 0).reshape(self.spec.shape)}
        result = self.codec.decompress(parts, self.shape)
        if isinstance(result, Sparse) and not self.is_cut:
            indices = np.asarray(result.indices)
            if not _rise_within(indices, size) or np.shape(result.values) != indices.shape:
                raise ValueError("its indices must rise, lie within the tensor, and each have a value")
            return Sparse(indices, np.asarray(result.values))
        values = dense(result, math.prod(self.shape))
        if not self.is_cut:
            return values
        return np.insert(values, self.places - np.arange(len(self.places)), 0)

    def apply(self, output: Array | Sparse, base: Array | None, in_place: bool = False) -> Array:
        """The flat words of the tensor. `output` is used up, and with `in_place` so is `base`."""
        dtype, addend = self.spec.dtype, base if self.base_use == ADDED else None
        where, values = output if isinstance(output, Sparse) else (slice(None), output)
        if self.gain != 1:
            values = values * np.float64(self.gain)
        is_own = values.flags.writeable and not any(np.may_share_memory(values, each) for each in self.parts.values())
        is_own &= str(self.codec.__module__).startswith(f"{__package__}.")  # a user's codec may keep its result
        values = values.astype(floats.working_type(dtype), order="C", copy=not is_own)
        if addend is not None:
            values += floats.widen(addend[where], dtype)
        words = changed = floats.narrow(values, dtype)
        if isinstance(output, Sparse):
            size = math.prod(self.spec.shape)
            words = np.zeros(size, dtype.word) if addend is None else addend if in_place else addend.copy()
            words[where] = changed
        if len(self.places):
            words[self.places] = self.kept
        return words

    def decode(self, base: Array | None, in_place: bool = False) -> Array:
        if self.needs_base and base is None:
            raise CorruptError("a lossy payload needs a base that its tensor does not name")
        with ieee_floats(), np.errstate(all="ignore"), parsing("a payload of", self.codec.id):
            return self.apply(self.output(base), base, in_place)


def max_payload_bytes(spec: Spec) -> int:
    """Both lists of parts at their largest, with room for coding that does not pay."""
    return 3 * room_for_parts(math.prod(spec.shape))


def _rise_within(places: Array, size: int) -> bool:
    return not len(places) or bool(places[0] >= 0 and places[-1] < size and (places[1:] > places[:-1]).all())


def dense(output: Array | Sparse, size: int) -> Array:
    if not isinstance(output, Sparse):
        return np.asarray(output).reshape(size)
    values = np.zeros(size, np.asarray(output.values).dtype)
    values[output.indices] = output.values
    return values
