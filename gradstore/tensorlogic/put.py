"""Put a version: check everything, encode its values while their blocks are written, then commit."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from gradstore.blocks.lmdb.batch import Batch
from gradstore.blocks.lmdb.local import local
from gradstore.codecs import tiles
from gradstore.codecs.base import TileCodec
from gradstore.codecs.compressor import Compressor, EncodingState, start_encoding
from gradstore.codecs.lossless import Lossless
from gradstore.codecs.lossy.encoder import Feedback, is_lossy, supports_lossy
from gradstore.codecs.registry import CodecLike
from gradstore.errors import ConflictError, CorruptError, InvalidInputError, LimitError
from gradstore.history.commit import Destination, Parents, SweptError, commit_version, find_destination
from gradstore.history.content import Content, write_content
from gradstore.history.meta import encode_meta
from gradstore.history.node import MAX_ATTACHMENTS, Node
from gradstore.history.payload import ChunkWriter
from gradstore.history.revisions import Revision, resolve
from gradstore.ipld.link import Link
from gradstore.runtime.workers import Job, run
from gradstore.tensorlogic.ahead import Begun
from gradstore.tensorlogic.context import Context
from gradstore.tensorlogic.encode import ArrayEncoder, Predecessor
from gradstore.tensorlogic.encode_lossy import LossyEncoder
from gradstore.tensorlogic.prepared import PreparedArray, PreparedTensor
from gradstore.tensorlogic.reconstruct import Decoder
from gradstore.tensorlogic.statistics import measure_composite
from gradstore.values.dtypes import Spec
from gradstore.values.schema import Schema
from gradstore.values.tree import Flat, flatten

MAX_ATTACHMENT_NAME = 255
MAX_RECODINGS = 2  # then a put keeps the bases that it has, or a faster writer could starve it
MAX_SWEEPS = 4  # the last two tries reuse nothing, in case what is missing was lost to damage
SMALL_BYTES = 8192
SLIGHT_SHARE = 0.005


@dataclass(frozen=True)
class Attachment:
    """A value for `put(attachments=...)`, with options. A bare value gets the defaults."""

    value: Any
    codec: CodecLike | Compressor = "lossless"
    against: Revision | None = None
    """The version whose attachment of the same name it may be coded against; by default the first parent."""
    chained: bool = False
    """Whether it describes the computation, and so enters the history digest."""


@dataclass(frozen=True, slots=True)
class _Draft:
    """A value that has passed every check."""

    flat: Flat
    coding: EncodingState
    against: Node | None = None
    chained: bool = False


def put(
    context: Context,
    value: Any,
    parent: Parents,
    ref: str | None,
    step: int | None,
    codec: CodecLike | Compressor,
    feedback: Feedback,
    meta: Mapping[Any, Any] | None,
    attachments: Mapping[str, Any] | None,
) -> Link:
    database = local(context.database)
    draft, attached = _Draft(flatten(value), start_encoding(codec, feedback)), _attachment_drafts(context, attachments)
    _refuse_shared_compressor([codec, *(getattr(each, "codec", None) for each in (attachments or {}).values())])
    meta_field = None if meta is None or (isinstance(meta, Mapping) and not meta) else encode_meta(meta)
    conflicts = sweeps = 0
    while True:
        with Batch(database, leased_at_once=bool(sweeps)) as batch:
            destination = find_destination(database, parent, ref, step)
            try:
                value_field, fields = _write_values(
                    context, batch, destination, draft, attached, sweeps < MAX_SWEEPS - 1
                )
                while True:
                    try:
                        link = commit_version(batch, destination, meta_field, value_field, fields)
                    except ConflictError:  # when appending, another writer came first: go on top of that one
                        if parent is not None:
                            raise
                    else:
                        for each in (draft, *attached.values()):
                            each.coding.commit()
                        return link
                    if (conflicts := conflicts + 1) <= MAX_RECODINGS:
                        break
                    destination = replace(find_destination(database, parent, ref, step), sweeps=destination.sweeps)
            except SweptError as error:
                if (sweeps := sweeps + 1) > MAX_SWEEPS:
                    raise ConflictError(f"a gc has overtaken this put {sweeps} times ({error}); try again") from None


def _write_values(
    context: Context,
    batch: Batch,
    destination: Destination,
    draft: _Draft,
    attached: dict[str, _Draft],
    may_reuse: bool,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields of the value and of its attachments, coded against versions that still have their payloads."""
    parent = destination.base if may_reuse else None
    value, fields = _write_value(context, batch, draft, parent.value if parent else None, destination.step), {}
    for name, each in attached.items():
        earlier = parent if not each.against else each.against if may_reuse and each.against.has_payload() else None
        field = _write_value(context, batch, each, earlier.attachments.get(name) if earlier else None, destination.step)
        fields[name] = field | {"chained": True} if each.chained else field
    return value, fields


def _refuse_shared_compressor(codecs: list[object]) -> None:
    compressors = [codec for codec in codecs if isinstance(codec, Compressor)]
    if len(set(compressors)) < len(compressors):
        raise InvalidInputError("a Compressor follows one stream: give the value and each attachment their own")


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
        drafts[str.__str__(name)] = _Draft(flat, start_encoding(given.codec, None), against, bool(given.chained))
    return drafts


def _write_value(context: Context, batch: Batch, draft: _Draft, before: Content | None, step: int) -> dict[str, Any]:
    schema, decoder, chunks = _schema(draft.flat, before), Decoder(context), ChunkWriter(batch)
    sizes = schema.array_bytes
    encoders: list[ArrayEncoder | LossyEncoder | PreparedArray] = []
    slight_bytes = _slight_bytes(sizes)

    def jobs() -> Iterator[Job]:
        for name, source in zip(schema.tensors, draft.flat.tensors, strict=True):
            if isinstance(source, PreparedTensor):
                encoders.extend(source.arrays)
                continue
            codec, specs = draft.coding.codec_for(name), source.form.arrays
            matrices = [tiles.as_matrix(array, spec) for array, spec in zip(source.load(), specs, strict=True)]
            if is_lossy(codec) and supports_lossy(source.form):
                earlier = _predecessor(before, name, 0, specs[0])
                encoders.append(lossy := LossyEncoder(context, decoder, specs[0], earlier, draft.coding, name, step))
                yield from lossy.jobs(matrices[0])
                continue
            exact = codec if isinstance(codec, TileCodec) else Lossless()
            for part, (matrix, spec) in enumerate(zip(matrices, specs, strict=True)):
                earlier = _predecessor(before, name, part, spec) if exact.has_payload else None
                encoders.append(encoder := ArrayEncoder(context, decoder, spec, exact, earlier))
                if not part and len(specs) > 1:
                    encoder.measures = measure_composite(source.form, matrices)
                yield from encoder.jobs(
                    matrix, spec.nbytes < slight_bytes, source.ahead if isinstance(source, Begun) else None
                )

    run(jobs(), context.threads, lambda tile: tile.owner.accept(tile, chunks))
    places = chunks.finish()
    done = [encoder.finish(batch, places) for encoder in encoders]
    draft.coding.raw_bytes, draft.coding.coded_bytes = sum(sizes), sum(encoder.coded_bytes for encoder in encoders)
    return write_content(batch, schema, draft.flat.scalars, [each[0] for each in done], [each[1] for each in done])


def _schema(flat: Flat, before: Content | None) -> Schema:
    with suppress(CorruptError):
        if before and before.schema.tokens == flat.tokens:
            return before.schema
    return Schema(flat.tokens)


def _slight_bytes(sizes: list[int]) -> int:
    """The size below which arrays are not worth coding: biases and norms take a third of the time, for no gain."""
    return SMALL_BYTES if sum(size for size in sizes if size < SMALL_BYTES) < SLIGHT_SHARE * sum(sizes) else 0


def _predecessor(before: Content | None, name: str, part: int, spec: Spec) -> Predecessor | None:
    if before is None:
        return None
    try:
        _, arrays = before.schema.tensors.get(name, (None, range(0)))
        if part >= len(arrays) or before.schema.arrays[arrays[part]] != spec:
            return None
        entry = before.entry(arrays[part])
        return Predecessor(entry, before.summaries[arrays[part]]) if entry.chunks is not None else None
    except CorruptError:  # a damaged parent only costs the delta
        return None
