"""Get values back: revision -> plan -> tensors -> tree."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import Any

from gradstore.errors import GradStoreError, InvalidInputError, NoPayloadError
from gradstore.history.ancestry import line, newest_before
from gradstore.history.content import Content
from gradstore.history.node import Node
from gradstore.history.version import Version
from gradstore.ipld.link import Link
from gradstore.runtime.cache import ENTRY_OVERHEAD_BYTES, Cache
from gradstore.runtime.forks import no_fork
from gradstore.tensorlogic.context import Context
from gradstore.tensorlogic.plan import Plan, make_plan
from gradstore.tensorlogic.reconstruct import MAX_REACH, Decoder
from gradstore.values import frameworks
from gradstore.values.names import matching, patterns_of, select
from gradstore.values.tree import shaped_like

PAYLOAD_SEARCH_VERSIONS = 100


@dataclass(frozen=True, slots=True)
class Request:
    """Which part of a version is wanted, and in what shape."""

    names: str | Iterable[str] | None
    attachment: str | None
    framework: str
    like: Any


def get(context: Context, node: Node, where: str, request: Request) -> Any:
    content = node.content(request.attachment, where)
    names = None if request.names is None else select(patterns_of(request.names), content.schema.leaves, where)
    plan = make_plan(context.database, content, names)
    return _build(context, node, content, plan, _deltas(plan), where, request)


def replay(
    context: Context, head: Node, where: str, request: Request, start: int | None, stop: int | None
) -> Iterator[tuple[Version, Any]]:
    """Check the request now; then yield the versions with `start <= step < stop`, oldest first."""
    for bound in (start, stop):
        if bound is not None and not (hasattr(bound, "__index__") and bound >= 0):
            raise InvalidInputError(f"start and stop are steps, which are integers from 0 up; {bound!r} is not")
    frameworks.builder(request.framework)
    nodes = takewhile(lambda node: node.step >= (start or 0), line(head if stop is None else newest_before(head, stop)))
    links = [node.link for node in nodes if request.attachment is None or request.attachment in node.attachments]
    if not links and start is None and stop is None:
        head.content(request.attachment, where)
    patterns = None if request.names is None else patterns_of(request.names)
    if links and patterns is not None:
        select(patterns, Node(context.database, links[0]).content(request.attachment, where).schema.leaves, where)
    return _replay(replace(context, cache=Cache(0)), links[::-1], where, request, patterns)


def _replay(
    context: Context, links: list[Link], where: str, request: Request, patterns: list[str] | None
) -> Iterator[tuple[Version, Any]]:
    """Looks one version ahead, to keep just the tiles that will be needed again."""

    def prepare(link: Link) -> tuple[Node, Content, Plan]:
        node = Node(context.database, link)
        content = node.content(request.attachment, where)
        names = (
            None if patterns is None else {name for each in patterns for name in matching(each, content.schema.leaves)}
        )
        return node, content, make_plan(context.database, content, names)

    upcoming = None
    for link, following in zip(links, [*links[1:], None], strict=False):
        with no_fork:
            node, content, plan = upcoming or prepare(link)
            try:
                upcoming = prepare(following) if following else None
            except GradStoreError:  # raised again in its turn, after this version has been given
                upcoming = None
            keep = _needed_next(plan, upcoming[2]) if upcoming else set()
            kept = [operation for name in keep for operation in plan.tensors[name][1]]
            room = sum(each.spec.nbytes + len(each.chunks) * ENTRY_OVERHEAD_BYTES for each in kept)
            context.cache.limit = max(context.cache.limit, (MAX_REACH + 2) * room)
            value = _build(context, node, content, plan, keep, f"{where}@{node.step}", request)
        yield Version(node), value


def _deltas(plan: Plan) -> set[str]:
    return {name for name, (_, operations) in plan.tensors.items() if any(each.entry.base for each in operations)}


def _needed_next(plan: Plan, following: Plan) -> set[str]:
    shared, deltas = plan.tensors.keys() & following.tensors.keys(), _deltas(following)
    return {
        name
        for name in shared
        if name in deltas or plan.tensors[name][1][0].entry == following.tensors[name][1][0].entry
    }


def _build(
    context: Context, node: Node, content: Content, plan: Plan, keep: Container[str], where: str, request: Request
) -> Any:
    make = frameworks.builder(request.framework)
    if lacking := plan.without_payload():
        raise _no_payload(node, lacking[0], where, request.attachment)
    arrays = Decoder(context).run(plan, keep, where)
    leaves = dict(plan.scalars)
    for name, (form, _) in plan.tensors.items():
        try:
            leaves[name] = make(form, arrays.pop(name))
        except InvalidInputError as error:
            raise InvalidInputError(f"cannot return {name!r}: {error}") from None
    tree = content.schema.build(leaves)
    return tree if request.like is None else shaped_like(tree, request.like)


def _no_payload(node: Node, name: str, where: str, attachment: str | None) -> NoPayloadError:
    way_out = "info() gives its digest and statistics, and names= can leave it out"
    for earlier in islice(line(node.parent()), PAYLOAD_SEARCH_VERSIONS):
        content = earlier.value if attachment is None else earlier.attachments.get(attachment)
        if content and name in content.schema.tensors and content.entry(content.schema.leaves[name].index).chunks:
            way_out = f"the nearest earlier version with a payload is at step {earlier.step}"
            break
    return NoPayloadError(f"{where} holds only a fingerprint of {name!r}; {way_out}")
