"""Copy a history under another codec, with the same steps, meta, digests and attachments. Tapes are not copied."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from gradstore.codecs.base import Codec, TileCodec
from gradstore.codecs.compressor import Compressor, start_encoding
from gradstore.codecs.fingerprint import Fingerprint
from gradstore.codecs.lossless import Lossless
from gradstore.codecs.lossy.encoder import Feedback, is_lossy, supports_lossy
from gradstore.codecs.registry import CodecLike, codec_chooser, parse_codec
from gradstore.errors import ConflictError, InvalidInputError
from gradstore.history import refs
from gradstore.history.ancestry import first_height, line, oldest_where
from gradstore.history.content import Content
from gradstore.history.node import Node
from gradstore.history.payload import Entry
from gradstore.history.version import Version
from gradstore.history.walk import Progress, check_progress
from gradstore.ipld.link import Link
from gradstore.runtime.forks import no_fork
from gradstore.runtime.memory import check_memory
from gradstore.runtime.text import counted
from gradstore.tensorlogic.context import Context
from gradstore.tensorlogic.get import trusted_resolver
from gradstore.tensorlogic.plan import Plan
from gradstore.tensorlogic.put import Attachment, PreparedArray, PreparedTensor, put
from gradstore.tensorlogic.reconstruct import Decoder
from gradstore.values.forms import Form, Source
from gradstore.values.words import from_words


def recompress(
    context: Context,
    head: Node,
    where: str,
    to: str,
    codec: CodecLike | Compressor,
    feedback: Feedback,
    progress: Progress | None,
) -> Link:
    check_progress(progress)
    refs.check_name(to)
    if first_height(head):
        raise InvalidInputError(f"{where} is partial, and a copy could not keep its history digests; pull the rest")
    codec_for, attachment_codec = start_encoding(codec, feedback).codec_for, _for_attachments(codec)
    last = None
    if tip := context.database.records(lambda records: refs.read_ref(records, to)):
        last = Node(context.database, tip)
        if to == re.split("[@~]", where)[0] or not _is_partial_copy(last, head, codec, feedback):
            raise ConflictError(f"the ref {to!r} exists, and is not a copy of {where} under this codec; name a new one")
    links = [node.link for node in line(head) if not last or node.height > last.height][::-1]
    if last and links and isinstance(codec, Compressor):
        _continue_compressor(codec, last.height + 1, to)
    latest = {name: node.link for node in reversed(list(line(last))) for name in node.attachments}
    for done, link in enumerate(links, 1):
        with no_fork():
            node = Node(context.database, link)
            load = partial(_leaves, context, node, f"{where}@{node.step}")
            attachments = {
                name: Attachment(
                    load(content, lambda name: attachment_codec),
                    attachment_codec,
                    against=latest[name].cid() if name in latest else None,
                    chained=bool(node.fields["attachments"][name].get("chained")),
                )
                for name, content in node.attachments.items()
                if name not in node.tape_attachments
            }
            parents = [each.cid() for each in ([last.link] if last else []) + node.parents[1:]]
            value, meta = load(node.value, codec_for), Version(node).meta
            new = put(context, value, parents, to, node.step, codec, feedback, meta, attachments)
            last = Node(context.database, new)
            latest |= dict.fromkeys(attachments, new)
        if progress:
            progress(done, len(links))
    assert last
    return last.link


def _continue_compressor(compressor: Compressor, copied: int, to: str) -> None:
    """A new Compressor must not repeat the warm-up of a copy that has `copied` versions, or drop its residuals."""
    if compressor.stats.steps >= copied:
        return
    if compressor.feedback == "residual" and copied > compressor.warmup:
        raise ConflictError(
            f"this Compressor lacks the residuals of the {counted(copied, 'version')} in {to!r}; continue with the "
            "Compressor that wrote them, load its state_dict, or name a new ref"
        )
    if compressor.stats.steps < compressor.warmup:
        compressor.stats = replace(compressor.stats, steps=min(copied, compressor.warmup))


def _for_attachments(codec: CodecLike | Compressor) -> Codec:
    """Attachments hold snapshots and settings, which must stay exact or the run could not be restored."""
    codec = codec.codec if isinstance(codec, Compressor) else codec
    parsed = parse_codec(codec) if isinstance(codec, Codec | str) else None
    return parsed if isinstance(parsed, TileCodec) and parsed.has_payload else Lossless()


def _is_partial_copy(tip: Node, head: Node, codec: CodecLike | Compressor, feedback: Feedback) -> bool:
    """Whether an earlier call with this codec could have written every version up to `tip`."""
    if tip.height > head.height:
        return False
    options = codec if isinstance(codec, Compressor) else Compressor(codec, feedback)
    codec_for, attachment_codec = codec_chooser(options.codec), _for_attachments(codec)
    originals = line(oldest_where(head, lambda node: node.height >= tip.height))
    for copy, original in zip(line(tip), originals, strict=False):
        if _identity(copy) != _identity(original):
            return False
        taped = original.taped_names
        is_expired = original.is_expired()  # then the copy may have been made before or after the expiry
        for attachment, content in _without_tapes(original).items():
            for name, (form, arrays) in content.schema.tensors.items():
                allowed = [wanted := codec_for(name) if attachment is None else attachment_codec]
                allowed += [Lossless()] if is_lossy(wanted) and copy.height < options.warmup else []
                allowed += [Fingerprint()] if is_expired else []
                copied = copy.contents[attachment]
                found = copied.entry(copied.schema.tensors[name].arrays[0])
                is_taped = attachment is None and name in taped
                coded_as = partial(_is_coded_as, found, content, arrays[0], is_taped, form, options.feedback)
                if not any(map(coded_as, allowed)):
                    return False
    return True


def _without_tapes(node: Node) -> dict[str | None, Content]:
    return {name: content for name, content in node.contents.items() if name not in node.tape_attachments}


def _identity(node: Node) -> object:
    digests = {name: content.digest for name, content in _without_tapes(node).items()}
    return node.history, node.fields.get("meta"), digests


def _is_coded_as(
    found: Entry, original: Content, array: int, is_taped: bool, form: Form, feedback: Feedback, codec: Codec
) -> bool:
    """Whether `found` is what `codec` makes of an array of the original. Lossless levels count as one codec."""
    entry = original.entry(array)
    if (entry.chunks is None and not is_taped) or not codec.has_payload:
        return found.chunks is None
    if _has_lost_bits(original, array):
        return found.loss == entry.loss
    if is_lossy(codec) and supports_lossy(form):
        return found.loss is not None and (found.label, found.loss.feedback) == (str(codec), feedback)
    return not found.loss and found.codec_name == (codec.id if isinstance(codec, TileCodec) else Lossless.id)


def _has_lost_bits(content: Content, array: int) -> bool:
    loss = content.entry(array).loss
    return loss is not None and loss.digest != content.summaries[array].digest


def _leaves(context: Context, node: Node, where: str, content: Content, codec_for: Callable[[str], Codec]) -> Any:
    """The value to put. Tensors whose exact bits are gone keep their fingerprint or their lossy payload as it is."""
    schema, is_expired = content.schema, node.is_expired()
    leaves: dict[str, Any] = dict(zip(schema.scalars, content.scalars, strict=True))
    on_tape, taped = node.taped_names if content is node.value else (), []
    for name, (form, arrays) in schema.tensors.items():
        stored = [PreparedArray(content.summaries[array], content.entry(array)) for array in arrays]
        is_wanted, is_fingerprint = not is_expired and codec_for(name).has_payload, stored[0].entry.chunks is None
        if is_wanted and is_fingerprint and name in on_tape:
            taped.append(name)
        elif not is_wanted or is_fingerprint:
            fingerprints = tuple(PreparedArray(each.summary, Entry(Fingerprint.id)) for each in stored)
            leaves[name] = PreparedTensor(form, list, arrays=fingerprints)
        elif _has_lost_bits(content, arrays[0]):
            leaves[name] = PreparedTensor(form, list, arrays=tuple(stored))
    if taped:
        leaves |= trusted_resolver(context, where)(node, taped, "numpy", False, where)
    plan = Plan(context.database, content, {name for name in schema.tensors if name not in leaves})
    with check_memory(sum(schema.array_bytes[array] for _, array in plan.arrays()), where):
        decoded = Decoder(context).run(plan, lambda name, entry: entry.base is not None, where)
    for name, matrices in decoded.items():
        form = schema.tensors[name].form
        leaves[name] = Source(form, list(map(from_words, matrices, form.arrays)).copy)
    return schema.build(leaves)
