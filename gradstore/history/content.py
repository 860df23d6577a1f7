"""One stored value: a version's own, or an attachment. Its blocks are read when first needed."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from blake3 import blake3

from gradstore.blocks.database import Database
from gradstore.blocks.lmdb.batch import Batch
from gradstore.errors import CorruptError, parsing, typed
from gradstore.history.lists import StoredList, write_bytes, write_list
from gradstore.history.payload import Entry, Loss
from gradstore.ipld import dagcbor
from gradstore.ipld.link import Link
from gradstore.runtime.forks import no_fork
from gradstore.runtime.lazy import lazy
from gradstore.values import scalars
from gradstore.values.forms import Form
from gradstore.values.scalars import Scalar
from gradstore.values.schema import Schema

PARSED_TOKEN_BYTES = 1000
LISTS = ("schema", "summary", "payload", "scalars")
_RECORD = struct.Struct("<32s3d2Q")

SUMMARY_DTYPE = np.dtype(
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


def checked_summaries(data: bytes, count: int) -> bytes:
    """`data`, if it is the summary of `count` arrays."""
    if len(data) != count * _RECORD.size:
        raise CorruptError(f"a summary has {len(data)} bytes for {count} arrays")
    return data


def unpack_summaries(data: bytes, count: int) -> list[Summary]:
    return list(map(Summary._make, _RECORD.iter_unpack(checked_summaries(data, count))))


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """What is known of a tensor without decoding it. `norm`, `mean` and `max_abs` cover its finite values."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    layout: str
    digest: str
    norm: float
    mean: float
    max_abs: float
    zeros: int
    nonfinite: int
    codec: str
    """As it was asked for, with its options."""
    delta: bool
    """Whether it is coded against a base."""
    raw_bytes: int
    stored_bytes: int
    """The length of its chunks, which other versions may share."""
    stored_as: str
    """The id of the codec that decodes it: the choice of `adaptive`, or `lossless` for a keyframe."""
    decoded_digest: str
    """Of what `get` returns. All of the above describes what was put."""
    error: float = 0.0
    """The measured L2 error, relative to `norm`."""
    max_error: float = 0.0
    """The largest error of one value."""
    feedback: str | None = None


def write_content(
    batch: Batch,
    schema: Schema,
    values: Sequence[Scalar],
    summaries: Sequence[Summary],
    entries: Sequence[Entry],
) -> dict[str, Any]:
    """The field of a version node that describes one value."""
    field = {
        "digest": schema.digest([summary.digest for summary in summaries], values),
        "schema": write_list(batch, schema.tokens),
        "summary": write_bytes(batch, pack_summaries(summaries)),
        "payload": write_list(batch, [entry.to_node() for entry in entries]),
    }
    if values:
        field["scalars"] = write_bytes(batch, dagcbor.encode([scalars.encode(value) for value in values]))
    return field


class Content:
    """Reads what `write_content` wrote."""

    def __init__(self, database: Database, field: Any) -> None:
        self._database = database
        with parsing("a stored value"):
            self._field: dict[str, Any] = typed(field, dict)
            self.digest = typed(field["digest"], bytes)

    @lazy
    def schema(self) -> Schema:
        tokens = self.stored_list("schema")
        key = tuple(tokens.links())
        with no_fork():
            if not (schema := self._database.parsed.get(key)):
                schema = Schema(tokens.items())
                if key:
                    self._database.parsed.add(key, schema, len(tokens) * PARSED_TOKEN_BYTES)
        return schema

    @lazy
    def summaries(self) -> list[Summary]:
        return unpack_summaries(self.stored_list("summary").joined(), len(self.schema.arrays))

    @lazy
    def scalars(self) -> list[Scalar]:
        with parsing("a list of scalars"):
            values = dagcbor.decode_own(self.stored_list("scalars").joined()) if "scalars" in self._field else []
            if len(typed(values, list)) != len(self.schema.scalars):
                raise ValueError("the schema has another number of them")
            return [scalars.decode(value) for value in values]

    def entry(self, array: int) -> Entry:
        return Entry.from_node(self._payload[array])

    @lazy
    def tensors(self) -> Mapping[str, TensorInfo]:
        return MappingProxyType({name: self._info(name, *tensor) for name, tensor in self.schema.tensors.items()})

    def links(self) -> list[Link]:
        """The blocks of its four lists."""
        return [link for key in LISTS if key in self._field for link in self.stored_list(key).links()]

    @lazy
    def payload(self) -> StoredList:
        """Its entries, which can be read without the schema."""
        return self.stored_list("payload")

    def check_lengths(self) -> None:
        if len(self.payload) != len(self.schema.arrays):
            raise CorruptError(f"a payload has {len(self.payload)} entries for {len(self.schema.arrays)} arrays")

    @lazy
    def _payload(self) -> StoredList:
        self.check_lengths()
        return self.payload

    def stored_list(self, key: str) -> StoredList:
        return StoredList(self._database, self._field.get(key))

    def _info(self, name: str, form: Form, arrays: range) -> TensorInfo:
        entries, summary = [self.entry(array) for array in arrays], self.summaries[arrays[0]]
        digest = summary.digest
        if len(arrays) > 1:
            digest = blake3(dagcbor.encode([*form.to_fields(), *(self.summaries[at].digest for at in arrays)])).digest()
        loss = entries[0].loss or Loss(digest, 0.0, 0.0, None)
        return TensorInfo(
            name,
            form.dtype.name,
            form.shape,
            form.layout,
            digest.hex(),
            *summary[1:],
            codec=entries[0].label or entries[0].codec,
            delta=any(entry.base for entry in entries),
            raw_bytes=sum(spec.nbytes for spec in form.arrays),
            stored_bytes=sum(chunk.length for entry in entries for chunk in entry.read_chunks(self._database)),
            stored_as=entries[0].codec,
            decoded_digest=loss.digest.hex(),
            error=loss.error,
            max_error=loss.max_error,
            feedback=loss.feedback,
        )
