"""Choose what travels: which refs, which of their versions, and which outlines of those that stay behind."""

import operator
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
from gradstore.history.holdings import Holdings
from gradstore.history.node import Node, node_or_outline
from gradstore.history.revisions import Revision, Revisions, label, resolve
from gradstore.history.walk import children_first
from gradstore.ipld.link import Link


def expanded(database: Database, revisions: Revisions) -> list[Revision]:
    """With each pattern replaced by the refs that match it. None means all refs."""
    result: list[Revision] = []
    for each in revisions if isinstance(revisions, list | tuple) else ["*" if revisions is None else revisions]:
        if not isinstance(each, str) or not re.search(r"[*?\[]", each):
            result.append(each)  # type: ignore[arg-type]
        elif names := [name for name in database.records(refs.ref_names) if fnmatchcase(name, each)]:
            result += names
        else:
            raise NotFoundError(f"{database.where} has no ref{'' if each == '*' else f' that matches {each!r}'}")
    if not result:
        raise InvalidInputError("the list of revisions is empty; None stands for all refs")
    return result


def everything(source: Database) -> list[Revision]:
    """Its refs and unnamed heads."""
    heads = list(map(str, source.records(refs.read_heads)))
    return [*source.records(refs.ref_names), *heads] if heads else expanded(source, None)


def named(database: Database, revision: Revision, to: str | None = None) -> tuple[str | None, Node]:
    """A revision's version, and the name that it travels under: `to`, or else the ref that it begins with."""
    node, name = resolve(database, revision), re.split("[~@]", label(revision))[0]
    return to or (name if not refs.name_problem(name) and ref_at(database, name) else None), node


def ref_at(database: Database, name: str) -> Link | None:
    return database.records(lambda records: refs.read_ref(records, name))


def check_renaming(to: str | None, count: int) -> None:
    if to is not None:
        refs.check_name(to)
        if count != 1:
            raise InvalidInputError(f"only one history can take the name {to!r}, and there are {count}")


def check_depth(depth: Any) -> None:
    if depth is not None and (isinstance(depth, bool) or not hasattr(depth, "__index__") or operator.index(depth) < 1):
        raise InvalidInputError(f"depth must be an integer from 1 up, not {depth!r:.40}")


@dataclass(frozen=True, slots=True)
class Selection:
    versions: list[Link]
    """Parents first."""
    beyond: set[Link]
    """What they lead to, but is not among them."""


def select(
    database: Database, tips: Iterable[Link], stop: Callable[[Link], bool] | None = None, depth: int | None = None
) -> Selection:
    """`tips` and their ancestors, as far as `depth` generations, up to those at which to `stop`, and that are here."""
    parents: dict[Link, list[Link]] = {}
    generation, count = list(dict.fromkeys(tips)), 0
    led_to, seen = set(generation), set(generation)
    while generation and (depth is None or count < depth):
        nodes = (node_or_outline(database, link) for link in generation if not (stop and stop(link)))
        older = []
        for node in (each for each in nodes if not each.is_outline):
            parents[node.link] = node.parents
            led_to.update(node.leads_to())
            older += [link for link in dict.fromkeys(node.parents) if link not in seen]
            seen.update(node.parents)
        generation, count = older, count + 1
    return Selection(children_first(parents)[::-1], led_to - parents.keys())


def descends(node: Node, link: Link) -> bool:
    """Whether `link` is `node` or one of its ancestors, as far as its history is here."""
    try:
        if is_on_line(Node(node.database, link), node):
            return True
    except BadBlockError:
        return False
    return link in select(node.database, [node.link]).versions


def outlines(database: Database, beyond: Iterable[Link], is_there: Callable[[Link], bool]) -> dict[Link, bytes]:
    """The nodes of those of `beyond` that will not be there, and of all that their skip links lead to."""
    found, pending = dict[Link, bytes](), sorted(beyond)
    while pending:
        if (link := pending.pop()) not in found and not is_there(link):
            node = node_or_outline(database, link)
            found[link] = node.to_bytes()
            pending += [node.far_link()] if node.parents else []
    return found


@dataclass(frozen=True, slots=True)
class Cargo:
    """What a sender sends."""

    versions: list[Link]
    expired: set[Link]
    held: list[Link]
    """The blocks that the versions hold, oldest first, but for those that the receiver is known to have."""
    outlines: Mapping[Link, bytes]


def cargo_of(database: Database, versions: list[Link], left_out: Mapping[Link, bytes], known: Holdings) -> Cargo:
    expired, held = set(), []
    for link in versions:
        if (node := Node(database, link)).is_expired():
            expired.add(link)
        held += known.add(node, with_payload=link not in expired)
    return Cargo(versions, expired, held, left_out)


@contextmanager
def beside_gc(database: Database) -> Iterator[None]:
    """A sender holds nothing back from gc, so a block that goes missing meanwhile need not be damage."""
    sweeps = database.sweeps()
    try:
        yield
    except CorruptError as error:
        if database.sweeps() == sweeps:
            raise
        raise swept(database, error) from None


def swept(database: Database, error: CorruptError) -> ConflictError:
    return ConflictError(f"a gc of {database.where} has come between ({error}); try again")
