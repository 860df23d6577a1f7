"""Write and read one stored value, which is a version's main value or an attachment.

A stored value is a digest and four stored lists: the schema, the scalars, and a summary and a payload entry per array.
Long scalars may have a fifth list, of patches.
"""

import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from blake3 import blake3

from gradstore.blocks.database import Database
from gradstore.blocks.lmdb.batch import Batch
from gradstore.errors import CorruptError, parsing, typed
from gradstore.history.lists import StoredList, write_bytes, write_list
from gradstore.history.patches import MAX_PATCHES, PATCHED_SIZES, apply_patches, make_patch
from gradstore.history.payload import Entry, Loss
from gradstore.ipld import dagcbor
from gradstore.ipld.link import Link
from gradstore.runtime.forks import no_fork
from gradstore.runtime.lazy import lazy
from gradstore.runtime.reprs import ByName, short_repr
from gradstore.values import scalars
from gradstore.values.forms import Form
from gradstore.values.scalars import Scalar
from gradstore.values.schema import Schema

PARSED_TOKEN_BYTES = 1000  # the memory that one schema token takes once it is parsed
LISTS = ("schema", "summary", "payload", "scalars", "patches")
_SUMMARY = struct.Struct("<32s3d2Q")

SUMMARY_DTYPE = np.dtype(
    [("digest", "<u8", 4), ("norm", "<f8"), ("mean", "<f8"), ("max_abs", "<f8"), ("zeros", "<u8"), ("nonfinite", "<u8")]
)
"""The layout of a `Summary`, for reading many at once with NumPy."""


class Summary(NamedTuple):
    """An array's digest and statistics, which survive expiry. `norm`, `mean` and `max_abs` ignore NaN and infinity."""

    digest: bytes
    norm: float
    mean: float
    max_abs: float
    zeros: int
    nonfinite: int


def checked_summaries(data: bytes, count: int) -> bytes:
    """Return `data` after checking that it holds the summaries of `count` arrays."""
    if len(data) != count * _SUMMARY.size:
        raise CorruptError(f"a summary has {len(data)} bytes for {count} arrays")
    return data


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """A stored tensor's description and statistics, available without decoding it.

    `digest` and the statistics describe the tensor that was put, even under a lossy codec. `norm` (L2), `mean` and
    `max_abs` cover its finite values; `zeros` and `nonfinite` are counts.

    >>> store.info("run@7").tensors["fc.weight"].norm
    """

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
    """The codec that was requested, with its options."""
    delta: bool
    """Whether the tensor is coded as a delta against an earlier tensor."""
    raw_bytes: int
    stored_bytes: int
    """The total length of its chunks. Other versions may share them."""
    stored_as: str
    """The id of the codec that was used, such as the one that `adaptive` chose, or `lossless` for a keyframe."""
    decoded_digest: str
    """The digest of the tensor that `get` returns. It differs from `digest` only under a lossy codec."""
    error: float = 0.0
    """The measured L2 error, relative to `norm`."""
    max_error: float = 0.0
    """The largest absolute error of any element."""
    feedback: str | None = None
    """The error feedback that was used: "ef21", "residual" or None."""

    def __repr__(self) -> str:
        faults = [name for name in ("nonfinite", "error") if getattr(self, name)]
        return short_repr(self, "name", "dtype", "shape", "norm", *faults, "codec", "stored_bytes")


def write_content(
    batch: Batch,
    schema: Schema,
    values: Sequence[Scalar],
    summaries: Sequence[Summary],
    entries: Sequence[Entry],
    base: "Content | None",
) -> dict[str, Any]:
    """Write a value's lists, and return the field that stands for the value in a version node."""
    field = {
        "digest": schema.digest([summary.digest for summary in summaries], values),
        "schema": write_list(batch, schema.tokens),
        "summary": write_bytes(batch, b"".join(_SUMMARY.pack(*summary) for summary in summaries)),
        "payload": write_list(batch, [entry.to_node() for entry in entries]),
    }
    if values:
        data = dagcbor.encode([scalars.encode(value) for value in values])
        field |= (base and base.patched_to(data, batch)) or {"scalars": write_bytes(batch, data)}
    return field


class Content:
    """Reads the field that `write_content` returned. Each list is loaded on first use."""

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
        data = checked_summaries(self.stored_list("summary").joined(), len(self.schema.arrays))
        return list(map(Summary._make, _SUMMARY.iter_unpack(data)))

    @lazy
    def scalars(self) -> list[Scalar]:
        with parsing("a list of scalars"):
            values = dagcbor.decode_own(self.scalar_bytes()) if "scalars" in self._field else []
            if len(typed(values, list)) != len(self.schema.scalars):
                raise ValueError("its length does not match the schema")
            return [scalars.decode(value) for value in values]

    def scalar_bytes(self) -> bytes:
        data = self.stored_list("scalars").joined()
        if "patches" not in self._field:
            return data
        if len(patches := self.stored_list("patches")) > MAX_PATCHES:
            raise CorruptError(f"a value's scalars have more than {MAX_PATCHES} patches")
        with parsing("a patch of scalars"):
            return apply_patches(data, patches.items())

    def patched_to(self, data: bytes, batch: Batch) -> dict[str, Any] | None:
        """The fields of a later value whose scalars are `data`, if those differ little from this value's."""
        if len(data) not in PATCHED_SIZES or "scalars" not in self._field:
            return None
        with suppress(CorruptError):  # a damaged parent costs only the patch
            fields: dict[str, Any] = {key: self._field[key] for key in ("scalars", "patches") if key in self._field}
            if (before := self.scalar_bytes()) == data:
                return fields
            patches = StoredList(self._database, fields.get("patches", []))
            if len(patches) < MAX_PATCHES and len(before) in PATCHED_SIZES and (patch := make_patch(before, data)):
                return fields | {"patches": patches.appended(batch, patch)}
        return None

    def entry(self, array: int) -> Entry:
        return Entry.from_node(self._checked_payload[array])

    @lazy
    def tensors(self) -> Mapping[str, TensorInfo]:
        return ByName({name: self._info(name, *tensor) for name, tensor in self.schema.tensors.items()})

    def links(self) -> list[Link]:
        """The blocks that hold the value's lists."""
        return [link for key in LISTS if key in self._field for link in self.stored_list(key).links()]

    @lazy
    def payload(self) -> StoredList:
        """The payload entries. Unlike `entry`, this does not load the schema."""
        return self.stored_list("payload")

    def check_lengths(self) -> None:
        if len(self.payload) != len(self.schema.arrays):
            raise CorruptError(f"a payload has {len(self.payload)} entries for {len(self.schema.arrays)} arrays")

    @lazy
    def _checked_payload(self) -> StoredList:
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
            codec=entries[0].label or entries[0].codec_name,
            delta=any(entry.base for entry in entries),
            raw_bytes=sum(spec.nbytes for spec in form.arrays),
            stored_bytes=sum(chunk.length for entry in entries for chunk in entry.read_chunks(self._database)),
            stored_as=entries[0].codec_name,
            decoded_digest=loss.digest.hex(),
            error=loss.error,
            max_error=loss.max_error,
            feedback=loss.feedback,
        )
