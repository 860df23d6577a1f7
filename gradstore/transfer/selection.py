"""Choose what to transfer: the refs, their versions and blocks, and outlines for the versions that are left out."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from gradstore.blocks.database import BadBlockError, Database
from gradstore.errors import ConflictError, CorruptError, InvalidInputError, NotFoundError
from gradstore.history import refs
from gradstore.history.ancestry import is_on_line
from gradstore.history.arguments import brief
from gradstore.history.node import Node, node_or_outline
from gradstore.history.revisions import MAX_REVISION_CHARS, Revision, Revisions, parse, resolve
from gradstore.history.walk import BlockSet, children_first
from gradstore.ipld.link import Link


def revision_list(revisions: Revisions) -> list[Revision]:
    """A `revisions` argument as a list, with its syntax checked. None becomes the pattern for all refs."""
    given: Any = revisions if isinstance(revisions, list | tuple) else ["*" if revisions is None else revisions]
    if not given:
        raise InvalidInputError("the list of revisions is empty; None stands for all refs")
    for revision in given:
        if not _is_pattern(revision):
            parse(revision)
    return list(given)


def _is_pattern(revision: object) -> bool:
    return isinstance(revision, str) and len(revision) <= MAX_REVISION_CHARS and bool(re.search(r"[*?\[]", revision))


def expand(database: Database, revisions: Revisions, with_heads: bool = False) -> list[Revision]:
    """Replace each pattern by the refs that match it. None means all refs and, if `with_heads`, all unnamed heads."""
    if revisions is None and with_heads and (heads := database.records(refs.read_heads)):
        return [*database.records(refs.ref_names), *map(str, heads)]
    result: list[Revision] = []
    for each in revision_list(revisions):
        if not _is_pattern(each):
            result.append(each)
        elif names := [name for name in database.records(refs.ref_names) if fnmatchcase(name, str(each))]:
            result += names
        else:
            raise NotFoundError(f"{database.where} has no ref{'' if each == '*' else f' that matches {brief(each)}'}")
    return result


def resolve_named(database: Database, revision: Revision, to: str | None = None) -> tuple[str | None, Node]:
    """A revision's name on the receiving side (`to`, or else the ref that it starts with), and its version."""
    node, (name, _) = resolve(database, revision), parse(revision)
    return to or (name if refs.find_ref(database, name) else None), node


def check_new_name(to: str | None, histories: int = 1) -> None:
    if to is not None:
        refs.check_name(to)
        if histories != 1:
            raise InvalidInputError(f"only one history can take the name {to!r}, and there are {histories}")


@dataclass(frozen=True, slots=True)
class Selection:
    versions: list[Link]
    """Parents before children."""
    frontier: set[Link]
    """The tips, parents and skip targets that were not selected."""


def select(
    database: Database, tips: Iterable[Link], stop: Callable[[Link], bool] | None = None, depth: int | None = None
) -> Selection:
    """Select up to `depth` generations from `tips`, stopping before outlines and versions for which `stop` is true."""
    parents: dict[Link, list[Link]] = {}
    generation, count = list(dict.fromkeys(tips)), 0
    linked, seen = set(generation), set(generation)
    while generation and (depth is None or count < depth):
        nodes = (node_or_outline(database, link) for link in generation if not (stop and stop(link)))
        older = []
        for node in (each for each in nodes if not each.is_outline):
            parents[node.link] = node.parents
            linked.update(node.linked_versions())
            older += [link for link in dict.fromkeys(node.parents) if link not in seen]
            seen.update(node.parents)
        generation, count = older, count + 1
    return Selection(children_first(parents)[::-1], linked - parents.keys())


def descends(node: Node, link: Link) -> bool:
    """Whether `link` is `node` or an ancestor of it. Ancestors beyond a gap in a partial history do not count."""
    try:
        if is_on_line(Node(node.database, link), node):
            return True
    except BadBlockError:
        return False
    return link in select(node.database, [node.link]).versions


def outlines(database: Database, frontier: Iterable[Link], will_exist: Callable[[Link], bool]) -> dict[Link, bytes]:
    """The nodes of the `frontier` versions that the receiver will lack, and of the versions that those skip to."""
    found, pending = dict[Link, bytes](), sorted(frontier)
    while pending:
        if (link := pending.pop()) not in found and not will_exist(link):
            node = node_or_outline(database, link)
            found[link] = node.to_bytes()
            pending += [node.skip_target()] if node.parents else []
    return found


@dataclass(frozen=True, slots=True)
class Outgoing:
    """The content of an export or a push."""

    versions: list[Link]
    expired: set[Link]
    blocks: list[Link]
    """The blocks that the versions need, oldest first, without those that the receiver is known to have."""
    outlines: Mapping[Link, bytes]


def collect(database: Database, versions: list[Link], left_out: Mapping[Link, bytes], known: BlockSet) -> Outgoing:
    """List the blocks of `versions`, skipping those in `known`, to which the others are added."""
    expired, blocks = set(), []
    for link in versions:
        if (node := Node(database, link)).is_expired():
            expired.add(link)
        blocks += known.add(node, with_payload=link not in expired)
    return Outgoing(versions, expired, blocks, left_out)


@contextmanager
def gc_as_conflict(database: Database, sweeps: int) -> Iterator[None]:
    """Report a missing block as a conflict instead of damage, if gc has deleted blocks since the count was `sweeps`."""
    try:
        yield
    except CorruptError as error:
        if database.sweeps() == sweeps:
            raise
        raise ConflictError(f"a gc of {database.where} ran during the transfer ({error}); try again") from None
