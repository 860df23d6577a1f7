"""Put a version: check everything, encode its values while their blocks are written, then commit."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gradstore.blocks.batch import Batch
from gradstore.codecs import tiles
from gradstore.codecs.base import Codec
from gradstore.codecs.registry import CodecLike, codec_chooser
from gradstore.errors import ConflictError, CorruptError, InvalidInputError, LimitError
from gradstore.history.commit import Parents, Place, commit_version, find_place
from gradstore.history.content import Content, write_content
from gradstore.history.meta import encode_meta
from gradstore.history.node import MAX_ATTACHMENTS, Node
from gradstore.history.payload import ChunkWriter
from gradstore.history.revisions import Revision, resolve
from gradstore.ipld.link import Link
from gradstore.runtime.workers import Job, run
from gradstore.tensorlogic.context import Context
from gradstore.tensorlogic.encode import ArrayEncoder, Predecessor
from gradstore.tensorlogic.reconstruct import Decoder
from gradstore.tensorlogic.statistics import measure_composite
from gradstore.values.dtypes import Spec
from gradstore.values.schema import Schema
from gradstore.values.tree import Flat, flatten

MAX_ATTACHMENT_NAME = 255
MAX_RECODINGS = 2  # then a put keeps the bases that it has, or a faster writer could starve it
SMALL_BYTES = 8192
SLIGHT_SHARE = 0.005


@dataclass(frozen=True)
class Attachment:
    """A value for `put(attachments=...)`, with options. A bare value gets the defaults."""

    value: Any
    codec: CodecLike = "lossless"
    against: Revision | None = None
    """The version whose attachment of the same name it may be coded against; by default the first parent."""
    chained: bool = False
    """Whether it describes the computation, and so enters the history digest."""


@dataclass(frozen=True, slots=True)
class _Draft:
    """A value that has passed every check."""

    flat: Flat
    codec_for: Callable[[str], Codec]
    against: Node | None = None
    chained: bool = False


def put(
    context: Context,
    value: Any,
    parent: Parents,
    ref: str | None,
    step: int | None,
    codec: CodecLike,
    meta: Mapping[Any, Any] | None,
    attachments: Mapping[str, Any] | None,
) -> Link:
    draft, attached = _Draft(flatten(value), codec_chooser(codec)), _attachment_drafts(context, attachments)
    meta_field = None if meta is None or (isinstance(meta, Mapping) and not meta) else encode_meta(meta)
    conflicts = 0
    while True:
        with Batch(context.database) as batch:
            place = find_place(context.database, parent, ref, step)
            value_field = _write_value(context, batch, draft, place.parents[0].value if place.parents else None)
            fields = {name: _write_attachment(context, batch, name, each, place) for name, each in attached.items()}
            while True:
                try:
                    return commit_version(batch, place, meta_field, value_field, fields)
                except ConflictError:  # when appending, another writer came first: go on top of that one
                    if parent is not None:
                        raise
                if (conflicts := conflicts + 1) <= MAX_RECODINGS:
                    break
                place = find_place(context.database, parent, ref, step)


def _attachment_drafts(context: Context, attachments: Mapping[str, Any] | None) -> dict[str, _Draft]:
    if attachments is None:
        return {}
    if not isinstance(attachments, Mapping):
        raise InvalidInputError(f"attachments must be a dict of names to values, not {type(attachments).__name__}")
    if len(attachments) > MAX_ATTACHMENTS:
        raise LimitError(f"a version has at most {MAX_ATTACHMENTS} attachments, not {len(attachments)}")
    for name in attachments:
        if not isinstance(name, str) or not name.isprintable() or not 0 < len(name.encode()) <= MAX_ATTACHMENT_NAME:
            raise InvalidInputError(
                f"{name!r:.80} cannot name an attachment: use printable text of 1 to {MAX_ATTACHMENT_NAME} bytes"
            )
    drafts = {}
    for name in sorted(attachments):
        given = attachments[name] if isinstance(attachments[name], Attachment) else Attachment(attachments[name])
        against = None if given.against is None else resolve(context.database, given.against)
        flat = flatten(given.value, f"the attachment {name!r}")
        drafts[str.__str__(name)] = _Draft(flat, codec_chooser(given.codec), against, bool(given.chained))
    return drafts


def _write_attachment(context: Context, batch: Batch, name: str, draft: _Draft, place: Place) -> dict[str, Any]:
    earlier = draft.against or next(iter(place.parents), None)
    field = _write_value(context, batch, draft, earlier.attachments.get(name) if earlier else None)
    return field | {"chained": True} if draft.chained else field


def _write_value(context: Context, batch: Batch, draft: _Draft, before: Content | None) -> dict[str, Any]:
    schema, decoder, chunks = _schema(draft.flat, before), Decoder(context), ChunkWriter(batch)
    sizes = [spec.nbytes for spec in schema.arrays]
    encoders: list[ArrayEncoder] = []
    slight_bytes = _slight_bytes(sizes)
    if sum(sizes) > tiles.TILE_BYTES:
        batch.start_writer()

    def jobs() -> Iterator[Job]:
        for name, source in zip(schema.tensors, draft.flat.tensors, strict=True):
            codec, specs = draft.codec_for(name), source.form.arrays
            matrices = [tiles.as_matrix(array, spec) for array, spec in zip(source.load(), specs, strict=True)]
            for part, (matrix, spec) in enumerate(zip(matrices, specs, strict=True)):
                encoders.append(
                    ArrayEncoder(context, decoder, spec, codec, _predecessor(before, name, part, spec, codec))
                )
                yield from encoders[-1].jobs(matrix, spec.nbytes < slight_bytes)
            if len(specs) > 1:
                encoders[-len(specs)].measures = measure_composite(source.form, matrices)

    run(jobs(), context.threads, lambda tile: tile.owner.accept(tile, chunks))
    places = chunks.finish()
    done = [encoder.finish(batch, places) for encoder in encoders]
    return write_content(batch, schema, draft.flat.scalars, [each[0] for each in done], [each[1] for each in done])


def _schema(flat: Flat, before: Content | None) -> Schema:
    with suppress(CorruptError):
        if before and before.schema.tokens == flat.tokens:
            return before.schema
    return Schema(flat.tokens)


def _slight_bytes(sizes: list[int]) -> int:
    """The size below which arrays are not worth coding: biases and norms take a third of the time, for no gain."""
    return SMALL_BYTES if sum(size for size in sizes if size < SMALL_BYTES) < SLIGHT_SHARE * sum(sizes) else 0


def _predecessor(before: Content | None, name: str, part: int, spec: Spec, codec: Codec) -> Predecessor | None:
    if before is None or not codec.has_payload:
        return None
    try:
        _, arrays = before.schema.tensors.get(name, (None, range(0)))
        if part >= len(arrays) or before.schema.arrays[arrays[part]] != spec:
            return None
        entry = before.entry(arrays[part])
        return Predecessor(entry, before.summaries[arrays[part]]) if entry.codec == codec.id else None
    except CorruptError:  # a damaged parent only costs the delta
        return None
