"""Manifests: the nodes in which refs, expiry marks and the boundary of a partial history travel with their blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gradstore.blocks.database import FORMAT, Database, check_format
from gradstore.blocks.lmdb.batch import node_block
from gradstore.errors import InvalidInputError, LimitError, natural, parsing, typed
from gradstore.history import refs
from gradstore.history.lists import StoredList, write_list
from gradstore.ipld.link import MAX_BLOCK_BYTES, Link

_LISTS = ("heads", "expired", "outlines", "requires")


@dataclass(frozen=True, slots=True)
class Manifest:
    refs: dict[str, Link] = field(default_factory=dict)
    heads: Sequence[Link] = ()
    expired: Sequence[Link] = ()
    """The versions that travel without their payloads."""
    outlines: Sequence[Link] = ()
    """The versions of which only the nodes travel."""
    requires: Sequence[Link] = ()
    """The versions that the receiver must have, with their histories."""

    def blocks(self) -> dict[Link, bytes]:
        """Its own node comes first."""
        pages = _Pages()
        lists = {key: write_list(pages, list(links)) for key in _LISTS if (links := getattr(self, key))}
        link, data = node_block({"manifest": FORMAT, "refs": self.refs, **lists})
        if len(data) > MAX_BLOCK_BYTES:
            raise LimitError(f"the names of {len(self.refs)} refs do not fit in one block; export fewer at a time")
        return {link: data, **pages}


class _Pages(dict[Link, bytes]):
    def add(self, link: Link, data: bytes) -> Link:
        self[link] = data
        return link


def check_roots(roots: Sequence[Link], where: str) -> None:
    """As far as their links tell."""
    if not roots:
        raise InvalidInputError(f"{where} holds no gradstore history: it has no root")
    for root in roots:
        if not root.is_node:
            check_root(root, None, where)


def check_root(root: Link, node: Any, where: str) -> None:
    if type(node) is not dict or not node.keys() & {"manifest", "gradstore"}:
        raise InvalidInputError(f"{where} holds no gradstore history: {root} is no manifest or version")


def read_manifest(database: Database, roots: Sequence[Link]) -> Manifest:
    """All that `roots` say together. One that is a version, as IPFS tools export it, stands for an unnamed head."""
    names: dict[str, Link] = {}
    lists: dict[str, list[Link]] = {key: [] for key in _LISTS}
    check_roots(roots, database.where)
    for root in roots:
        check_root(root, node := database.node(root), database.where)
        if "gradstore" in node:
            lists["heads"].append(root)
            continue
        with parsing("the manifest of", database.where):
            check_format(natural(node["manifest"]), "the manifest of", database.where)
            for name, link in node["refs"].items():
                if problem := refs.name_problem(name):
                    raise ValueError(f"{name!r:.80} cannot name a ref: {problem}")
                if names.setdefault(name, typed(link, Link)) != link:  # an earlier root has taken the name
                    lists["heads"].append(link)
            for key, links in lists.items():
                links += [typed(link, Link) for link in StoredList(database, node.get(key, [])).items()]
    return Manifest(names, **{key: list(dict.fromkeys(links)) for key, links in lists.items()})
