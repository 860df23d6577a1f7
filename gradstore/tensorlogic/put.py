"""Put a version: prepare its values, choose their bases, encode them, and commit.

The encoded blocks go to disk in the background, but no ref or head leads to them until the commit.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gradstore.blocks.lmdb.batch import Batch
from gradstore.blocks.lmdb.local import local
from gradstore.codecs import tiles
from gradstore.codecs.base import TileCodec
from gradstore.codecs.compressor import Compressor, EncodingState, start_encoding
from gradstore.codecs.lossless import Lossless
from gradstore.codecs.lossy.encoder import Feedback, is_lossy, supports_lossy
from gradstore.codecs.registry import CodecLike
from gradstore.errors import ConflictError, CorruptError, InvalidInputError, LimitError
from gradstore.history.arguments import brief
from gradstore.history.commit import Parents, SweptError, commit_version, find_destination
from gradstore.history.content import Content, Summary, write_content
from gradstore.history.lists import check_joined_size
from gradstore.history.meta import encode_meta
from gradstore.history.node import MAX_ATTACHMENTS, Node
from gradstore.history.payload import Chunk, ChunkWriter, Entry
from gradstore.history.revisions import Revision, resolve
from gradstore.ipld.link import Link
from gradstore.runtime.workers import LARGE_BYTES, Job, run
from gradstore.tensorlogic.context import Context
from gradstore.tensorlogic.encode import ExactEncoder, Predecessor
from gradstore.tensorlogic.encode_lossy import LossyEncoder
from gradstore.tensorlogic.reconstruct import Decoder
from gradstore.tensorlogic.statistics import measure_composite
from gradstore.values.dtypes import Spec
from gradstore.values.forms import Source, StreamedSource
from gradstore.values.schema import Schema
from gradstore.values.tree import Flat, flatten

MAX_ATTACHMENT_NAME = 255
MAX_REENCODINGS = 2  # after more conflicts a put keeps its encoding, or a faster writer could starve it
MAX_SWEEPS = 4  # the last two attempts use no bases, in case a missing block was lost to damage and not to gc
SMALL_BYTES = 8192
NEGLIGIBLE_SHARE = 0.005
STREAMED_BYTES = 64 << 20


@dataclass(frozen=True)
class Attachment:
    """A value for `put(attachments=...)`, with options. A bare value gets the defaults.

    Example: `store.put(gradients, attachments={"weights": Attachment(weights, against="run@100")})`
    """

    value: Any
    codec: CodecLike | Compressor = "lossless"
    against: Revision | None = None
    """The version whose attachment of the same name may serve as the base; by default the first parent."""
    chained: bool = False
    """Whether the attachment is part of the history digest."""


class PreparedArray(NamedTuple):
    """An array whose summary and payload entry are known already. It stands in for an encoder."""

    summary: Summary
    entry: Entry
    coded_bytes: int = 0

    def finish(self, batch: Batch, written: dict[int, Chunk]) -> tuple[Summary, Entry]:
        return self.summary, self.entry


@dataclass(frozen=True, slots=True)
class PreparedTensor(Source):
    """A tensor that needs no encoding: a finished fingerprint, or a payload that the store already holds."""

    arrays: tuple[PreparedArray, ...] = ()


class _Draft(NamedTuple):
    """The version's value or one of its attachments, flattened and checked."""

    flat: Flat
    encoding: EncodingState
    against: Node | None
    chained: bool
    deltas: bool = True


_Drafts = dict[str | None, _Draft]  # by attachment name; None is the version's own value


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
    deltas: bool = True,
) -> Link:
    """Tries again if another writer appended to `ref` first, or if a gc deleted a block that the version needs.

    Without `deltas`, the exact arrays need no earlier payload, except one that they equal.
    """
    database = local(context.database)
    drafts = _prepare(context, Attachment(value, codec), feedback, attachments)
    drafts = {name: draft._replace(deltas=deltas) for name, draft in drafts.items()}
    meta_field = None if meta is None or (isinstance(meta, Mapping) and not meta) else encode_meta(meta)
    conflicts, sweeps, must_encode = 0, 0, True
    with ExitStack() as open_batch:
        while True:
            destination = find_destination(database, parent, ref, step)
            if must_encode:
                open_batch.close()
                batch = open_batch.enter_context(Batch(database, leased_at_once=sweeps > 0))
                bases = _choose_bases(drafts, destination.base) if sweeps < MAX_SWEEPS - 1 else {}
                value_field, attachment_fields = _encode(context, batch, drafts, bases, destination.step)
                sweeps_before_encoding = destination.sweeps
            try:
                destination = replace(destination, sweeps=sweeps_before_encoding)
                link = commit_version(batch, destination, meta_field, value_field, attachment_fields)
                break
            except ConflictError:
                if parent is not None:
                    raise
                must_encode = (conflicts := conflicts + 1) <= MAX_REENCODINGS
            except SweptError as error:
                if (sweeps := sweeps + 1) > MAX_SWEEPS:
                    raise ConflictError(f"gc deleted this put's blocks {sweeps} times ({error}); try again") from None
                must_encode = True
    for draft in drafts.values():
        draft.encoding.commit()
    return link


def _prepare(context: Context, value: Attachment, feedback: Feedback, attachments: Mapping[str, Any] | None) -> _Drafts:
    """Flatten the value and its attachments, and refuse whatever cannot be stored."""
    drafts: _Drafts = {}
    for name, given in [(None, value), *_checked_attachments({} if attachments is None else attachments)]:
        flat = flatten(given.value, "the value" if name is None else f"the attachment {name!r}")
        check_joined_size(sum(len(scalar) for scalar in flat.scalars if isinstance(scalar, str | bytes)))
        encoding = start_encoding(given.codec, feedback if name is None else None)
        if encoding.compressor and any(other.encoding.compressor is encoding.compressor for other in drafts.values()):
            raise InvalidInputError("a Compressor follows one stream: give the value and each attachment their own")
        against = None if given.against is None else resolve(context.database, given.against)
        drafts[name] = _Draft(flat, encoding, against, bool(given.chained))
    return drafts


def _checked_attachments(attachments: Mapping[str, Any]) -> list[tuple[str, Attachment]]:
    if not isinstance(attachments, Mapping):
        raise InvalidInputError(f"attachments must be a dict of names to values, not {type(attachments).__name__}")
    if len(attachments) > MAX_ATTACHMENTS:
        raise LimitError(f"a version has at most {MAX_ATTACHMENTS} attachments, not {len(attachments)}")
    for name in attachments:
        if not isinstance(name, str) or not name.isprintable() or not 0 < len(name.encode()) <= MAX_ATTACHMENT_NAME:
            raise InvalidInputError(
                f"{brief(name, 80)} cannot name an attachment: use printable text of 1 to {MAX_ATTACHMENT_NAME} bytes"
            )
    return [
        (str.__str__(name), value if isinstance(value, Attachment) else Attachment(value))
        for name, value in sorted(attachments.items())
    ]


def _choose_bases(drafts: _Drafts, parent: Node | None) -> dict[str | None, Content]:
    """For each draft, the earlier value that its arrays may be coded against. The encoders decide for each array."""
    bases = {}
    for name, draft in drafts.items():
        if draft.against and not draft.against.has_payload():
            continue
        version = draft.against or parent
        if version and (base := version.value if name is None else version.attachments.get(name)):
            bases[name] = base
    return bases


def _encode(
    context: Context, batch: Batch, drafts: _Drafts, bases: dict[str | None, Content], step: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Add all blocks to `batch`. Returns the version node's fields for the value and for the attachments."""
    schemas = {name: _schema(draft.flat, bases.get(name)) for name, draft in drafts.items()}  # first: it checks limits
    fields = {
        name: _encode_value(context, batch, drafts[name], schemas[name], bases.get(name), step) for name in drafts
    }
    return fields[None], {name: field for name, field in fields.items() if name is not None}


def _schema(flat: Flat, base: Content | None) -> Schema:
    """The steps of a run usually share one schema, and reusing the base's saves building it."""
    with suppress(CorruptError):
        if base and base.schema.tokens == flat.tokens:
            return base.schema
    return Schema(flat.tokens)


def _encode_value(
    context: Context, batch: Batch, draft: _Draft, schema: Schema, base: Content | None, step: int
) -> dict[str, Any]:
    decoder, chunks, encoding, sizes = Decoder(context), ChunkWriter(batch), draft.encoding, schema.array_bytes
    by_name: dict[str, list[ExactEncoder | LossyEncoder | PreparedArray]] = {name: [] for name in schema.tensors}
    # Compressing biases and norms takes a third of the time, and saves nothing unless they are much of the value.
    small_is_negligible = sum(size for size in sizes if size < SMALL_BYTES) < NEGLIGIBLE_SHARE * sum(sizes)

    def jobs(name: str, source: Source) -> Iterator[Job]:
        encoders = by_name[name]
        if isinstance(source, PreparedTensor):
            encoders.extend(source.arrays)
            return
        codec, specs = encoding.codec_for(name), source.form.arrays
        matrices = [tiles.as_matrix(array, spec) for array, spec in zip(source.load(), specs, strict=True)]
        if is_lossy(codec) and supports_lossy(source.form):
            previous = _predecessor(base, name, 0, specs[0])
            encoders.append(lossy := LossyEncoder(context, decoder, specs[0], previous, encoding, name, step))
            yield from lossy.jobs(matrices[0])
            return
        exact = codec if isinstance(codec, TileCodec) else Lossless()
        for part, (matrix, spec) in enumerate(zip(matrices, specs, strict=True)):
            previous = _predecessor(base, name, part, spec) if exact.has_payload else None
            previous = previous if draft.deltas else previous and previous._replace(may_be_base=False)
            measures = measure_composite(source.form, matrices) if part == 0 and len(specs) > 1 else None
            encoders.append(encoder := ExactEncoder(context, decoder, spec, exact, previous, measures))
            yield from encoder.jobs(matrix, small_is_negligible and spec.nbytes < SMALL_BYTES)

    # Small tensors go first, in this thread. Beside a worker, each of their many short calls would wait for the GIL.
    is_large = {name: sizes[arrays[0]] >= LARGE_BYTES for name, (_, arrays) in schema.tensors.items()}
    for group in _groups(
        sorted(zip(schema.tensors, draft.flat.tensors, strict=True), key=lambda each: is_large[each[0]])
    ):
        group_jobs = (job for tensor in group for job in jobs(*tensor))
        run(group_jobs, context.threads, lambda result: result.encoder.accept(result, chunks))
    written, encoders = chunks.finish(), [encoder for own in by_name.values() for encoder in own]
    arrays = [encoder.finish(batch, written) for encoder in encoders]
    encoding.raw_bytes, encoding.coded_bytes = sum(sizes), sum(encoder.coded_bytes for encoder in encoders)
    summaries, entries = [summary for summary, _ in arrays], [entry for _, entry in arrays]
    field = write_content(batch, schema, draft.flat.scalars, summaries, entries, base)
    return field | {"chained": True} if draft.chained else field


def _groups(tensors: Iterable[tuple[str, Source]]) -> Iterator[list[tuple[str, Source]]]:
    """Split tensors into groups that load at most `STREAMED_BYTES`, or one larger tensor.

    The workers load the next tensor while they still encode the last, so only the end of a group frees all of them.
    """
    group: list[tuple[str, Source]] = []
    loaded = 0
    for name, source in tensors:
        if isinstance(source, StreamedSource):
            size = sum(spec.nbytes for spec in source.form.arrays)
            if (loaded := loaded + size) > STREAMED_BYTES:
                yield group
                group, loaded = [], size
        group.append((name, source))
    yield group


def _predecessor(base: Content | None, name: str, part: int, spec: Spec) -> Predecessor | None:
    with suppress(CorruptError):  # a damaged parent costs only the delta
        if base and name in base.schema.tensors and part < len(arrays := base.schema.tensors[name].arrays):
            index = arrays[part]
            if base.schema.arrays[index] == spec and (entry := base.entry(index)).chunks is not None:
                return Predecessor(entry, base.summaries[index])
    return None
