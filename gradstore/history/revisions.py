"""Resolve revisions: a CID, a ref or the end of a CID, followed by any number of `~N` and `@STEP`."""

import re
from collections.abc import Sequence

from multiformats import CID

from gradstore.blocks.database import BadBlockError, Database
from gradstore.errors import InvalidInputError, NotFoundError
from gradstore.history import refs
from gradstore.history.ancestry import first_height, oldest_where
from gradstore.history.node import Node
from gradstore.history.version import Version
from gradstore.ipld.link import Link
from gradstore.values.names import suggestion

Revision = CID | Version | str
Revisions = Revision | Sequence[Revision] | None

_REVISION = re.compile(r"([^~@]+)((?:~[0-9]{0,20}|@[0-9]{1,20})*)")
_ENDING = re.compile(r"[a-z2-7]{8,58}")
_BASE32 = "abcdefghijklmnopqrstuvwxyz234567"


def label(revision: Revision) -> str:
    """How messages speak of a revision."""
    return str(Link.of(revision)) if isinstance(revision, CID) else str(revision)


def resolve(database: Database, revision: Revision) -> Node:
    try:
        return Node(database, locate(database, revision))
    except BadBlockError:  # a drop and a gc may have come between the ref and its version
        return Node(database, locate(database, revision))


def locate(database: Database, revision: Revision) -> Link:
    """The link of a revision's version, which may yet turn out to be damaged."""
    if isinstance(revision, CID):
        return _present(database, Link.of(revision))
    if not isinstance(revision, str | Version):
        raise InvalidInputError(f"a revision is a CID, a Version or a string, not {revision!r:.80}")
    if not (parts := _REVISION.fullmatch(text := str(revision))):
        raise InvalidInputError(f"{text!r} is not a revision; the forms are CID, REF, REF~N and REF@STEP")
    link, so_far = _by_name(database, parts[1]), parts[1]
    for sign, digits in re.findall(r"([~@])([0-9]*)", parts[2]):
        link = (_back if sign == "~" else _at_step)(Node(database, link), int(digits or 1), so_far).link
        so_far += sign + digits
    return link


def _by_name(database: Database, name: str) -> Link:
    if link := Link.parse(name):
        return _present(database, link)
    if not refs.name_problem(name) and (link := database.records(lambda records: refs.read_ref(records, name))):
        return link
    found = _by_ending(database, name) if _ENDING.fullmatch(name) else []
    if len(found) > 1:
        raise InvalidInputError(f"{name!r} is the end of both {found[0]} and {found[1]}; give more of it")
    if not found:
        hint = suggestion(name, database.records(refs.ref_names))
        if name.startswith("bafy"):
            hint = "; to shorten a CID, keep its last 8 or more characters"
        raise NotFoundError(f"there is no ref or version {name!r}{hint}")
    return found[0]


def _present(database: Database, link: Link) -> Link:
    if not link.is_node or not database.has(link):
        raise NotFoundError(f"there is no version {link} in this store")
    return link


def _by_ending(database: Database, ending: str) -> list[Link]:
    bits = sum(_BASE32.index(letter) << 5 * place for place, letter in enumerate(reversed(ending[-8:])))
    last_bytes = (bits >> 2 & 0xFFFFFFFF).to_bytes(4, "big")  # the last letter ends in two bits of padding
    return [link for link in database.ending_in(last_bytes) if link.is_node and str(link).endswith(ending)]


def _back(node: Node, count: int, where: str) -> Node:
    if count > (most := node.height - first_height(node)):
        history = "history" if most == node.height else "partial history"
        raise NotFoundError(f"there is no {where}~{count}: the {history} of {where} begins at {where}~{most}")
    return oldest_where(node, lambda each: each.height >= node.height - count)


def _at_step(node: Node, step: int, where: str) -> Node:
    if step > node.step:
        raise NotFoundError(f"there is no {where}@{step}: {where} is at step {node.step}")
    found = oldest_where(node, lambda each: each.step >= step)
    if found.step != step:
        earlier = found.parent()
        nearest = f"nearest steps are {earlier.step} and {found.step}" if earlier else f"first step is {found.step}"
        partial = ", for the history is partial; pull the rest" if found.parents and not earlier else ""
        raise NotFoundError(f"there is no {where}@{step}: the {nearest}{partial}")
    return found
