"""Get and replay: make a plan for a version, decode its arrays, and rebuild the tree around them."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, takewhile
from typing import Any

import numpy as np

from gradstore.codecs.tiles import grid
from gradstore.errors import CorruptError, GradStoreError, InvalidInputError, NoPayloadError, UntrustedTapeError
from gradstore.history.ancestry import line, newest_before
from gradstore.history.arguments import check_step_range
from gradstore.history.node import Node, check_present
from gradstore.history.payload import Entry
from gradstore.history.version import Version
from gradstore.ipld.link import Link
from gradstore.runtime.cache import ITEM_OVERHEAD_BYTES, Cache
from gradstore.runtime.forks import no_fork
from gradstore.runtime.memory import check_memory
from gradstore.tensorlogic.context import Context, Resolver
from gradstore.tensorlogic.plan import Plan
from gradstore.tensorlogic.reconstruct import MAX_BASES, Decoder
from gradstore.values import frameworks
from gradstore.values.dtypes import Array
from gradstore.values.forms import StreamedSource
from gradstore.values.names import matching, patterns_of, select
from gradstore.values.tree import shaped_like
from gradstore.values.words import element_dtype

PAYLOAD_SEARCH_VERSIONS = 100

_NO_PAYLOAD = "info() gives its digest and statistics, and names= can leave it out"


@dataclass(frozen=True, slots=True)
class Request:
    """The options of `Store.get` and `Store.replay`."""

    names: str | Iterable[str] | None
    attachment: str | None
    framework: str
    like: Any
    approximate: bool = False
    skips_fingerprints: bool = False
    """Leave out the tensors that have no payload, taped ones included."""


def get(context: Context, node: Node, where: str, request: Request) -> Any:
    with _dropped_as_not_found(context, node.link):
        content = node.content(request.attachment, where)
        names = None if request.names is None else select(patterns_of(request.names), content.schema.names, where)
        return _build(context, node, Plan(context.database, content, names), _is_delta, where, request)


def streamed_leaves(
    context: Context, node: Node, where: str, names: str | Iterable[str] | None, attachment: str | None
) -> dict[str, Any]:
    """A value's leaves by name, with a `StreamedSource` for each tensor. Loading decodes it, and caches nothing."""
    with no_fork(), _dropped_as_not_found(context, node.link):
        content = node.content(attachment, where)
        chosen = None if names is None else select(patterns_of(names), content.schema.names, where)
        plan, decoder = Plan(context.database, content, chosen), Decoder(replace(context, cache=Cache(0)))
        if plan.tensors or attachment is None:
            _refuse_expired(node, plan, where, attachment)

    def load(name: str) -> list[Array]:
        single = copy.copy(plan)
        single.tensors = {name: plan.tensors[name]}
        specs = plan.tensors[name].form.arrays
        with no_fork(), _dropped_as_not_found(context, node.link), check_memory(_decoded_bytes(single, "torch"), where):
            arrays = _decode(decoder, node, single, lambda *_: False, where, attachment)[name]
        return [np.ndarray(spec.shape, element_dtype(spec), words) for words, spec in zip(arrays, specs, strict=True)]

    return plan.scalars | {name: StreamedSource(each.form, partial(load, name)) for name, each in plan.tensors.items()}


@contextmanager
def _dropped_as_not_found(context: Context, version: Link) -> Iterator[None]:
    """Reports a missing block as NotFoundError, not as damage, if its version was dropped and collected meanwhile."""
    try:
        yield
    except CorruptError:
        check_present(context.database, version)
        raise


def _is_delta(name: str, entry: Entry) -> bool:
    """A get caches deltas: their chains are slow to decode, and the next version is likely to build on them."""
    return entry.base is not None


def replay(
    context: Context, head: Node, where: str, request: Request, start: int | None, stop: int | None
) -> Iterator[tuple[Version, Any]]:
    """Checks the request at once, and returns an iterator over the versions with `start <= step < stop`."""
    check_step_range(start, stop)
    frameworks.builder(request.framework)
    nodes = takewhile(lambda node: node.step >= (start or 0), line(head if stop is None else newest_before(head, stop)))
    attachment = request.attachment
    links = [node.link for node in nodes if attachment is None or attachment in node.attachments]
    if not links and attachment is not None and all(attachment not in node.attachments for node in line(head)):
        head.content(attachment, where)  # raises NotFoundError, with the attachments that exist
    patterns = None if request.names is None else patterns_of(request.names)
    if links and patterns is not None:
        select(patterns, Node(context.database, links[0]).content(attachment, where).schema.names, where)
    return _replay(replace(context, cache=Cache(0)), links[::-1], where, request, patterns)


def _replay(
    context: Context, links: list[Link], where: str, request: Request, patterns: list[str] | None
) -> Iterator[tuple[Version, Any]]:
    """Plans one version ahead, to cache only the tiles that the next version needs."""

    def prepare(link: Link) -> tuple[Node, Plan]:
        node = Node(context.database, link)
        content = node.content(request.attachment, where)
        names = (
            None if patterns is None else {name for each in patterns for name in matching(each, content.schema.names)}
        )
        return node, Plan(context.database, content, names)

    upcoming = None
    for link, following in zip(links, [*links[1:], None], strict=False):
        with no_fork(), _dropped_as_not_found(context, link):
            node, plan = upcoming or prepare(link)
            upcoming, needed = None, set()
            with suppress(GradStoreError):  # raised again in the next round, after this version is yielded
                if following:
                    upcoming = prepare(following)
                    needed = _needed_next(plan, upcoming[1])
            specs = [plan.content.schema.arrays[array] for name, array in plan.arrays() if name in needed]
            tile_bytes = sum(spec.nbytes + grid(spec).count * ITEM_OVERHEAD_BYTES for spec in specs)
            context.cache.limit = max(context.cache.limit, (MAX_BASES + 2) * tile_bytes)
            value = _build(context, node, plan, partial(_is_among, needed), f"{where}@{node.step}", request)
        yield Version(node), value


def _is_among(names: set[str], name: str, entry: Entry) -> bool:
    return name in names


def _needed_next(plan: Plan, following: Plan) -> set[str]:
    """The tensors of `plan` that the following version uses as bases or repeats unchanged."""
    return {
        name
        for name, array in following.arrays()
        if name in plan.tensors
        and (
            (entry := following.content.entry(array)).base or entry == plan.content.entry(plan.tensors[name].arrays[0])
        )
    }


def _build(
    context: Context, node: Node, plan: Plan, keep: Callable[[str, Entry], bool], where: str, request: Request
) -> Any:
    make = frameworks.builder(request.framework)
    leaves: dict[str, Any] = dict(plan.scalars)
    if plan.tensors or request.attachment is None:  # an attachment's scalars, such as weight digests, never expire
        _refuse_expired(node, plan, where, request.attachment)
    with check_memory(_decoded_bytes(plan, request.framework), where):
        if request.skips_fingerprints:
            plan.remove({name for name, array in plan.arrays() if plan.content.entry(array).chunks is None})
        elif request.attachment is None and node.tape_attachments and (taped := plan.remove(node.taped_names)):
            leaves |= trusted_resolver(context, where)(node, taped, request.framework, request.approximate, where)
        arrays = _decode(Decoder(context), node, plan, keep, where, request.attachment)
        for name, tensor in plan.tensors.items():
            try:
                leaves[name] = make(tensor.form, arrays.pop(name))
            except InvalidInputError as error:
                raise InvalidInputError(f"cannot return {name!r}: {error}") from None
            except (RuntimeError, TypeError, ValueError) as error:
                if tensor.form.layout == "dense":
                    raise
                raise CorruptError(f"the arrays of {name!r} of {where} do not form a tensor: {error}") from error
    tree = plan.content.schema.build(leaves)
    return tree if request.like is None else shaped_like(tree, request.like)


def _decode(
    decoder: Decoder, node: Node, plan: Plan, keep: Callable[[str, Entry], bool], where: str, attachment: str | None
) -> dict[str, list[Array]]:
    try:
        return decoder.run(plan, keep, where)
    except NoPayloadError as error:
        name = next((name for name, array in plan.arrays() if plan.content.entry(array).chunks is None), None)
        raise NoPayloadError(f"{error}; {_payload_advice(node, name, attachment, _NO_PAYLOAD)}") from None
    except CorruptError:
        _refuse_expired(node, plan, where, attachment)  # the version may have just expired
        raise


def trusted_resolver(context: Context, where: str) -> Resolver:
    if not context.resolver:
        raise UntrustedTapeError(
            f"{where} is kept as a tape, and reading it runs the tensor operators that the tape lists. If you trust "
            "its source, open the store with trust_tapes=True, or run gradstore --trust-tapes VERB"
        )
    return context.resolver


def _decoded_bytes(plan: Plan, framework: str) -> int:
    size = sum(plan.content.schema.array_bytes[array] for tensor in plan.tensors.values() for array in tensor.arrays)
    if framework != "torch":  # the other frameworks get sparse and quantized tensors as dense ones
        forms = (tensor.form for tensor in plan.tensors.values() if tensor.form.layout != "dense")
        size += sum(math.prod(filter(None, form.shape)) * max(form.dtype.itemsize, 4) for form in forms)
    return size


def _refuse_expired(node: Node, plan: Plan, where: str, attachment: str | None) -> None:
    if node.is_expired():
        advice = _payload_advice(node, next(iter(plan.tensors), None), attachment, "`log` shows what has expired")
        raise NoPayloadError(f"{where} has expired, and keeps only digests and statistics; {advice}") from None


def _payload_advice(node: Node, name: str | None, attachment: str | None, otherwise: str) -> str:
    with suppress(CorruptError):
        for earlier in islice(line(node.parent()), PAYLOAD_SEARCH_VERSIONS) if name is not None else ():
            content = earlier.value if attachment is None else earlier.attachments.get(attachment)
            if (
                content
                and not earlier.is_expired()
                and name in content.schema.tensors
                and content.entry(content.schema.tensors[name].arrays[0]).chunks
            ):
                return f"the nearest earlier version with a payload is at step {earlier.step}"
    return otherwise
