"""A compressed value outside a store: its bytes, and its parts to look at."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from gradstore.codecs import envelope
from gradstore.codecs.base import TileCodec
from gradstore.codecs.exact import exact_words
from gradstore.codecs.lossy.payload import Payload
from gradstore.codecs.registry import stored_codec
from gradstore.errors import NotFoundError, parsing, typed
from gradstore.ipld import dagcbor
from gradstore.runtime.lazy import lazy
from gradstore.values import scalars
from gradstore.values.dtypes import Array, Spec
from gradstore.values.names import suggestion
from gradstore.values.scalars import Scalar
from gradstore.values.schema import Schema
from gradstore.values.words import from_words

_MAGIC = b"GSC"
_ERROR = struct.Struct("<d")


@dataclass(frozen=True)
class CompressedTensor:
    """One array. Each of its `parts` is an attribute too, such as `.indices` and `.values` after `topk`."""

    _spec: Spec = field(repr=False)
    codec: str
    """The id of the codec that decodes it."""
    error: float
    """The relative L2 error, as measured."""
    _check: bytes = field(repr=False)
    """The beginning of the digest of what it decodes to."""
    _chunks: Sequence[bytes] = field(repr=False)

    @property
    def dtype(self) -> str:
        return self._spec.dtype.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self._spec.shape

    @property
    def nbytes(self) -> int:
        return sum(map(len, self._chunks))

    @lazy
    def parts(self) -> Mapping[str, Array]:
        """Of an exact tensor, just its `values`."""
        if not (payload := self._payload):
            return {"values": from_words(self._decode(None), self._spec)}
        return {**payload.parts, **payload.codec.derived(payload.parts, payload.shape)}

    @property
    def delta(self) -> bool:
        """Whether it builds on the step before."""
        return bool(self._payload and self._payload.needs_base)

    @lazy
    def _payload(self) -> Payload | None:
        codec = stored_codec(self.codec)
        return None if isinstance(codec, TileCodec) else Payload.from_bytes(codec, self._spec, b"".join(self._chunks))

    def _decode(self, base: Array | None) -> Array:
        """Its flat words, given those of the step before."""
        if self._payload:
            return self._payload.decode(base)
        codec = stored_codec(self.codec)
        assert isinstance(codec, TileCodec)
        return exact_words([memoryview(chunk) for chunk in self._chunks], self._spec, codec).reshape(-1)

    def __getattr__(self, name: str) -> Array:
        if name.startswith("_") or name == "parts" or name not in self.parts:
            raise AttributeError(f"this compressed tensor has no part {name!r}; `.parts` has them all")
        return self.parts[name]


class Compressed:
    """What `Compressor.compress` returns. Index it by a tensor's name; with a single tensor, that can be left out."""

    def __init__(self, schema: Schema, values: Sequence[Scalar], arrays: Sequence[CompressedTensor]) -> None:
        self._schema, self._scalars, self._arrays = schema, values, arrays

    @property
    def tensors(self) -> Mapping[str, CompressedTensor]:
        return MappingProxyType({name: self._arrays[each.arrays[0]] for name, each in self._schema.tensors.items()})

    @lazy
    def nbytes(self) -> int:
        """The length of `to_bytes()`."""
        return len(self.to_bytes())

    def to_bytes(self) -> bytes:
        arrays = [[each.codec, _ERROR.pack(each.error), each._check, list(each._chunks)] for each in self._arrays]
        node = [self._schema.tokens, list(map(scalars.encode, self._scalars)), arrays]
        return envelope.seal(_MAGIC, dagcbor.encode(node))

    @staticmethod
    def from_bytes(data: bytes) -> "Compressed":
        body = envelope.unseal(_MAGIC, data, "a compressed value", "Compressed.to_bytes")
        with parsing("a compressed value"):
            tokens, values, rows = dagcbor.decode_own(bytes(body))
            schema = Schema(tokens)
            arrays = [
                CompressedTensor(
                    spec,
                    typed(codec, str),
                    _unpack(error),
                    typed(check, bytes),
                    [typed(each, bytes) for each in chunks],
                )
                for spec, (codec, error, check, chunks) in zip(schema.arrays, rows, strict=True)
            ]
            return Compressed(
                schema, [scalars.decode(each) for each, _ in zip(values, schema.scalars, strict=True)], arrays
            )

    def __getitem__(self, name: str) -> CompressedTensor:
        if name not in self._schema.tensors:
            raise NotFoundError(f"there is no tensor {name!r}{suggestion(str(name), self._schema.tensors)}")
        return self._arrays[self._schema.tensors[name].arrays[0]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._schema.tensors)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or len(self._schema.tensors) != 1:
            raise AttributeError(f"a Compressed has no {name!r}; for the parts of one of its tensors, index it by name")
        return getattr(self._arrays[0], name)

    def __repr__(self) -> str:
        return f"<Compressed: {len(self._schema.tensors)} tensors in {self.nbytes} bytes>"


def _unpack(error: bytes) -> float:
    if len(error) != _ERROR.size:
        raise ValueError("an error is not a double")
    return float(_ERROR.unpack(error)[0])
