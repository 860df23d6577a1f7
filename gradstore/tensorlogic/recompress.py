"""Rewrite a line of versions under another codec, keeping all that digests and audits rest on."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gradstore.codecs.base import Codec, TileCodec
from gradstore.codecs.compressor import Compressor, start_encoding
from gradstore.codecs.fingerprint import Fingerprint
from gradstore.codecs.lossless import Lossless
from gradstore.codecs.lossy.encoder import Feedback
from gradstore.codecs.registry import CodecLike, parse_codec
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
from gradstore.runtime.memory_limits import check_memory
from gradstore.tensorlogic.context import Context
from gradstore.tensorlogic.plan import Plan
from gradstore.tensorlogic.prepared import PreparedArray, PreparedTensor
from gradstore.tensorlogic.put import Attachment, put
from gradstore.tensorlogic.reconstruct import Decoder
from gradstore.values.forms import Source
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
    codec_for, side_codec = start_encoding(codec, feedback).codec_for, _for_attachments(codec)
    last = _written_so_far(context, head, where, to)
    links = [node.link for node in line(head) if not last or node.height > last.height][::-1]
    latest = {name: node.link for node in reversed(list(line(last))) for name in node.attachments}
    for done, link in enumerate(links, 1):
        with no_fork():
            node = Node(context.database, link)
            load = partial(_leaves, context, node, f"{where}@{node.step}")
            attachments = {
                name: Attachment(
                    load(content, lambda name: side_codec),
                    side_codec,
                    against=latest[name].cid() if name in latest else None,
                    chained=bool(node.fields["attachments"][name].get("chained")),
                )
                for name, content in node.attachments.items()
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


def _for_attachments(codec: CodecLike | Compressor) -> Codec:
    """Snapshots and settings must stay exact, or the run could no longer be restored at all."""
    parsed = parse_codec(codec) if isinstance(codec, Codec | str) else None
    return parsed if isinstance(parsed, TileCodec) and parsed.has_payload else Lossless()


def _written_so_far(context: Context, head: Node, where: str, to: str) -> Node | None:
    """The tip of `to`, if that is an earlier rewriting of this line."""
    if not (link := context.database.records(lambda records: refs.read_ref(records, to))):
        return None
    tip = Node(context.database, link)
    twin = oldest_where(head, lambda node: node.height >= tip.height) if tip.height <= head.height else head
    if twin.link == tip.link or (twin.history, twin.fields.get("meta")) != (tip.history, tip.fields.get("meta")):
        raise ConflictError(f"the ref {to!r} exists, and is no copy of {where} under another codec; name a new one")
    return tip


def _leaves(context: Context, node: Node, where: str, content: Content, codec_for: Callable[[str], Codec]) -> Any:
    """The value, for `put`. Only a tensor whose very input is at hand can be coded anew."""
    schema, is_expired = content.schema, node.is_expired()
    leaves: dict[str, Any] = dict(zip(schema.scalars, content.scalars, strict=True))
    for name, (form, arrays) in schema.tensors.items():
        stored = [PreparedArray(content.summaries[array], content.entry(array)) for array in arrays]
        summary, entry, _ = stored[0]
        if is_expired or entry.chunks is None or not codec_for(name).has_payload:
            leaves[name] = PreparedTensor(
                form, list, arrays=tuple(PreparedArray(each[0], Entry(Fingerprint.id)) for each in stored)
            )
        elif entry.loss and entry.loss.digest != summary.digest:
            leaves[name] = PreparedTensor(form, list, arrays=tuple(stored))
    plan = Plan(context.database, content, {name for name in schema.tensors if name not in leaves})
    with check_memory(sum(schema.array_bytes[array] for _, array in plan.arrays()), where):
        decoded = Decoder(context).run(plan, lambda name, entry: entry.base is not None, where)
    for name, matrices in decoded.items():
        form = schema.tensors[name].form
        leaves[name] = Source(form, list(map(from_words, matrices, form.arrays)).copy)
    return schema.build(leaves)
