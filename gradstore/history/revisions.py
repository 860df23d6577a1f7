"""Resolve revisions: a CID, a ref or a CID suffix, followed by any number of `~N` and `@STEP`."""

import re
from collections.abc import Sequence
from functools import partial

from multiformats import CID

from gradstore.blocks.database import BadBlockError, Database
from gradstore.errors import InvalidInputError, NotFoundError
from gradstore.history import refs
from gradstore.history.ancestry import first_height, oldest_where
from gradstore.history.arguments import brief
from gradstore.history.node import Node
from gradstore.history.version import Version
from gradstore.ipld.link import Link
from gradstore.values.names import suggestion

Revision = CID | Version | str
Revisions = Revision | Sequence[Revision] | None

MAX_REVISION_CHARS = 4096

_REVISION = re.compile(r"([^~@]+)((?:~[0-9]{0,20}|@[0-9]{1,20})*)")
_CID_SUFFIX = re.compile(r"[a-z2-7]{8,58}")
_BASE32 = "abcdefghijklmnopqrstuvwxyz234567"


def label(revision: Revision) -> str:
    """The revision as text, for messages."""
    return str(Link.of(revision)) if isinstance(revision, CID) else str(revision)


def resolve(database: Database, revision: Revision) -> Node:
    try:
        return Node(database, locate(database, revision))
    except BadBlockError:  # a drop and a gc may have run between reading the ref and reading its version
        return Node(database, locate(database, revision))


def locate(database: Database, revision: Revision) -> Link:
    """Like `resolve`, but without reading the version's node, so that it works for a damaged version."""
    if isinstance(revision, CID):
        return _present(database, Link.of(revision))
    so_far, modifiers = parse(revision)
    link = _by_name(database, so_far)
    for sign, digits in re.findall(r"([~@])([0-9]*)", modifiers):
        link = (_back if sign == "~" else _at_step)(Node(database, link), int(digits or 1), so_far).link
        so_far += sign + digits
    return link


def parse(revision: Revision) -> tuple[str, str]:
    """Check a revision's syntax, and split it into its name and its `~N` and `@STEP` modifiers."""
    if not isinstance(revision, Revision):
        raise InvalidInputError(f"a revision is a CID, a Version or a string, not {brief(revision, 80)}")
    if len(text := label(revision)) > MAX_REVISION_CHARS:
        raise InvalidInputError(f"{brief(text, 80)} is not a revision: it is over {MAX_REVISION_CHARS} characters long")
    if not (parts := _REVISION.fullmatch(text)):
        raise InvalidInputError(f"{brief(text)} is not a revision; the forms are CID, REF, REF~N and REF@STEP")
    return parts[1], parts[2]


def find_root(database: Database, revision: Revision, verb: str) -> bytes:
    """The record key of the ref, or else the unnamed head, that `revision` names. `verb` is for the error message."""
    name, modifiers = parse(revision)
    if not modifiers:  # avoid reading the version, which may be lost
        if refs.find_ref(database, name):
            return refs.ref_key(name)
        if (head := Link.parse(name)) and database.records(partial(refs.read_root, key=refs.head_key(head))):
            return refs.head_key(head)
    link, roots = locate(database, revision), database.records(refs.read_roots)
    if refs.head_key(link) in roots:
        return refs.head_key(link)
    ref = next((refs.root_name(key) for key, root in roots.items() if root == link), None)
    hint = f"name the ref {ref!r}, which points at that version" if ref else "`refs` lists them"
    raise InvalidInputError(f"{verb} takes a ref or an unnamed head, and {label(revision)} is neither; {hint}")


def _by_name(database: Database, name: str) -> Link:
    if link := Link.parse(name):
        return _present(database, link)
    if link := refs.find_ref(database, name):
        return link
    found = _by_suffix(database, name) if _CID_SUFFIX.fullmatch(name) else []
    if len(found) > 1:
        raise InvalidInputError(f"{name!r} is the end of both {found[0]} and {found[1]}; give more characters")
    if not found:
        hint = suggestion(name, database.records(refs.ref_names))
        if name.startswith("bafy"):
            hint = "; to shorten a CID, keep its last 8 or more characters"
        raise NotFoundError(f"there is no ref or version {brief(name)}{hint}")
    return found[0]


def _present(database: Database, link: Link) -> Link:
    if not link.is_node or not database.has(link):
        raise NotFoundError(f"there is no version {link} in this store")
    return link


def _by_suffix(database: Database, suffix: str) -> list[Link]:
    bits = sum(_BASE32.index(letter) << 5 * index for index, letter in enumerate(reversed(suffix[-8:])))
    last_bytes = (bits >> 2 & 0xFFFFFFFF).to_bytes(4, "big")  # the last letter ends in two bits of padding
    return [link for link in database.ending_in(last_bytes) if link.is_node and str(link).endswith(suffix)]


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
        partial = ", because the history is partial; pull the rest" if found.parents and not earlier else ""
        raise NotFoundError(f"there is no {where}@{step}: the {nearest}{partial}")
    return found
