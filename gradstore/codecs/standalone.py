"""The two byte formats that work without a store: a compressed value, and a lossless delta between two arrays.

Both are wrapped in the same way: three magic letters, a version byte, the body, and a checksum.
"""

import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
from blake3 import blake3

from gradstore.codecs import tiles
from gradstore.codecs.base import TileCodec
from gradstore.codecs.lossless import Lossless
from gradstore.codecs.lossy.payload import Payload
from gradstore.codecs.registry import stored_codec
from gradstore.codecs.streams import Reader, Writer
from gradstore.errors import CorruptError, FormatVersionError, InvalidInputError, NotFoundError, parsing, typed
from gradstore.ipld import dagcbor
from gradstore.runtime import workers
from gradstore.runtime.forks import no_fork
from gradstore.runtime.lazy import lazy
from gradstore.runtime.threads import default_threads
from gradstore.values import frameworks, scalars, words
from gradstore.values.dtypes import Array, Spec
from gradstore.values.names import suggestion
from gradstore.values.schema import Schema

_CHECKSUM_BYTES = 8
_VALUE_MAGIC, _DELTA_MAGIC, _VERSION = b"GSC", b"GSD", b"\x01"


@dataclass(frozen=True)
class CompressedTensor:
    """One tensor of a `Compressed`. Each of its `parts` is also an attribute, such as `.indices` after `topk`."""

    _spec: Spec = field(repr=False)
    codec: str
    """The id of the codec that decodes the tensor."""
    error: float
    """The measured relative L2 error."""
    _checksum: bytes = field(repr=False)  # the `checksum` of the decoded array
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
        """The named arrays that the codec produced. An exact tensor has one part, `values`."""
        if not (payload := self._payload):
            return {"values": words.from_words(self._decode(None), self._spec)}
        return {**payload.parts, **payload.codec.derived(payload.parts, payload.shape)}

    @property
    def delta(self) -> bool:
        """Whether decoding needs the previous step."""
        return bool(self._payload and self._payload.needs_base)

    @lazy
    def _payload(self) -> Payload | None:
        codec = stored_codec(self.codec)
        return None if isinstance(codec, TileCodec) else Payload.from_bytes(codec, self._spec, b"".join(self._chunks))

    def _decode(self, base: Array | None) -> Array:
        """Decode to flat words. `base` holds the flat words of the previous step."""
        if self._payload:
            return self._payload.decode(base)
        codec = stored_codec(self.codec)
        assert isinstance(codec, TileCodec)
        return codec.decode_array([memoryview(chunk) for chunk in self._chunks], self._spec).reshape(-1)

    def __getattr__(self, name: str) -> Array:
        if name.startswith("_") or name == "parts" or name not in self.parts:
            raise AttributeError(f"this compressed tensor has no part {name!r}; `.parts` lists its parts")
        return self.parts[name]


class Compressed:
    """The result of `Compressor.compress`. Indexing it by a tensor's name gives a `CompressedTensor`.

    A value with only one tensor also has that tensor's attributes: `Compressor("topk:k=9").compress(grad).indices`.
    """

    def __init__(self, schema: Schema, values: Sequence[scalars.Scalar], arrays: Sequence[CompressedTensor]) -> None:
        self._schema, self._scalars, self._arrays = schema, values, arrays

    @property
    def tensors(self) -> Mapping[str, CompressedTensor]:
        return MappingProxyType({name: self[name] for name in self})

    @lazy
    def nbytes(self) -> int:
        """The length of `to_bytes()`."""
        return len(self.to_bytes())

    def to_bytes(self) -> bytes:
        """Serialize the value, with a checksum, for `from_bytes` or `Compressor.decompress`."""
        rows = [[a.codec, struct.pack("<d", a.error), a._checksum, list(a._chunks)] for a in self._arrays]
        return _wrap(_VALUE_MAGIC, dagcbor.encode([self._schema.tokens, [*map(scalars.encode, self._scalars)], rows]))

    @staticmethod
    def from_bytes(data: bytes) -> "Compressed":
        """Parse the result of `to_bytes`. Raises `CorruptError` if `data` is truncated or damaged."""
        body = _unwrap(_VALUE_MAGIC, data, "a compressed value", "Compressed.to_bytes")
        with parsing("a compressed value"):
            tokens, values, rows = dagcbor.decode_own(bytes(body))
            schema, arrays = Schema(tokens), []
            for spec, (codec, error, check, chunks) in zip(schema.arrays, rows, strict=True):
                error, chunks = np.frombuffer(error, "<f8").item(), [typed(chunk, bytes) for chunk in chunks]
                arrays.append(CompressedTensor(spec, typed(codec, str), error, typed(check, bytes), chunks))
            values = [scalars.decode(value) for value, _ in zip(values, schema.scalars, strict=True)]
            return Compressed(schema, values, arrays)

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


def encode_delta(base: Any, target: Any) -> bytes:
    """Compress `target` losslessly, predicting it from `base` wherever that saves space. Returns the bytes.

    Both must be dense NumPy, PyTorch or JAX arrays of the same dtype and shape, or `InvalidInputError` is raised.

        assert np.array_equal(decode_delta(before, encode_delta(before, after)), after)
    """
    with no_fork():
        (spec, before), (target_spec, after) = _dense_matrix(base, "base"), _dense_matrix(target, "target")
        if spec != target_spec:
            raise InvalidInputError(f"the base is {spec} but the target is {target_spec}; they must agree")

        def encode(tile: int) -> bytes:
            return Lossless().encode(tiles.cut(after, spec, tile), spec.dtype, [tiles.cut(before, spec, tile)]).data

        chunks: list[bytes] = []
        workers.run(_tile_jobs(spec, encode), default_threads(), chunks.append)
        lengths = Writer()
        lengths.varint(*map(len, chunks))
        return _wrap(_DELTA_MAGIC, checksum(before, spec), lengths.finish(), *chunks)


def decode_delta(base: Any, data: bytes) -> Array:
    """Rebuild the target from `data = encode_delta(base, target)`, and return it as a new NumPy array.

    Raises `InvalidInputError` for the wrong base, and `CorruptError` if `data` is truncated or damaged.
    """
    reader = Reader(_unwrap(_DELTA_MAGIC, data, "a delta", "encode_delta"))
    with no_fork():
        spec, before = _dense_matrix(base, "base")
        if reader.take(_CHECKSUM_BYTES) != checksum(before, spec):
            raise InvalidInputError("this is not the base that the delta was made against")
        lengths = [reader.varint(tiles.TILE_BYTES) for _ in range(tiles.grid(spec).count)]
        chunks = [reader.take(length) for length in lengths]
        reader.finish()
        after = np.empty(before.shape, spec.dtype.word)

        def decode(tile: int) -> None:
            base_tile = tiles.cut(before, spec, tile)
            out = np.empty_like(base_tile)
            Lossless().decode(chunks[tile], spec.dtype, [base_tile], out)
            tiles.grid(spec).view(after, tile)[...] = out

        workers.run(_tile_jobs(spec, decode), default_threads())
        return words.from_words(after, spec)


def compression_ratio(original_size: int, compressed_size: int) -> float:
    """Return `original_size / compressed_size`, so `compression_ratio(100, 25)` is 4.

    The ratio is 1 if both sizes are 0, and infinite if only the second is. A negative size raises `InvalidInputError`.
    """
    if original_size < 0 or compressed_size < 0:
        raise InvalidInputError(f"sizes cannot be negative: {original_size} and {compressed_size}")
    if not compressed_size:
        return math.inf if original_size else 1.0
    return original_size / compressed_size


def checksum(array_words: Array, spec: Spec) -> bytes:
    """The first bytes of an array's digest."""
    return words.digest(array_words, spec)[:_CHECKSUM_BYTES]


def _tile_jobs(spec: Spec, work: Callable[[int], Any]) -> list[workers.Job]:
    count = tiles.grid(spec).count
    return [workers.Job(spec.nbytes // count, partial(work, tile)) for tile in range(count)]


def _dense_matrix(array: Any, role: str) -> tuple[Spec, Array]:
    try:
        source = frameworks.source(array)
    except InvalidInputError as error:
        raise InvalidInputError(f"cannot encode the {role}: {error}") from None
    if not source or source.form.layout != "dense":
        raise InvalidInputError(f"the {role} must be a dense array, which this {type(array).__name__} is not")
    [spec], [loaded] = source.form.arrays, source.load()
    return spec, tiles.as_matrix(loaded, spec)


def _wrap(magic: bytes, *body: bytes) -> bytes:
    data = b"".join([magic, _VERSION, *body])
    return data + blake3(data).digest(_CHECKSUM_BYTES)


def _unwrap(magic: bytes, data: object, what: str, producer: str) -> memoryview:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InvalidInputError(f"{what} must be bytes, not {type(data).__name__}")
    view = memoryview(bytes(data))
    content, check = view[:-_CHECKSUM_BYTES], view[-_CHECKSUM_BYTES:]
    if content[: len(magic)] != magic or blake3(content).digest(_CHECKSUM_BYTES) != check:
        raise CorruptError(f"{what} is truncated or damaged, or did not come from {producer}")
    if content[len(magic) : len(magic) + 1] != _VERSION:
        raise FormatVersionError(f"{what} was made by a newer release; upgrade gradstore")
    return content[len(magic) + 1 :]
