"""Manifests: the root nodes of CAR files and of refs on IPFS. They carry what a local store keeps in records."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gradstore.blocks.database import FORMAT, BadBlockError, Database, check_format
from gradstore.blocks.lmdb.batch import node_block
from gradstore.errors import InvalidInputError, LimitError, natural, parsing, typed
from gradstore.history import refs
from gradstore.history.lists import StoredList, write_list
from gradstore.ipld.link import MAX_BLOCK_BYTES, Link
from gradstore.transfer.external import ExternalDatabase

T = TypeVar("T")

_LISTS = ("heads", "expired", "outlines", "requires")


@dataclass(frozen=True, slots=True)
class Manifest:
    refs: dict[str, Link] = field(default_factory=dict)
    heads: Sequence[Link] = ()
    expired: Sequence[Link] = ()
    """Versions that are sent without their payloads."""
    outlines: Sequence[Link] = ()
    """Versions of which only the node is sent."""
    requires: Sequence[Link] = ()
    """Versions that the receiver must already have, with their histories."""

    @property
    def tips(self) -> list[Link]:
        return [*self.refs.values(), *self.heads]

    def to_blocks(self) -> dict[Link, bytes]:
        """The manifest node first, and then the pages of its lists."""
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
    """Refuse roots that cannot be manifests or versions, judging by their CIDs alone."""
    if not roots:
        raise InvalidInputError(f"{where} holds no gradstore history: it has no root")
    if wrong := [root for root in roots if not root.is_node]:
        raise _no_history(wrong[0], where)


def _no_history(root: Link, where: str) -> InvalidInputError:
    return InvalidInputError(f"{where} holds no gradstore history: {root} is neither a manifest nor a version")


def parse_manifest(database: Database, roots: Mapping[Link, Any], read_pages: bool = True) -> Manifest:
    """Merge decoded root nodes into one manifest. A root that is a version, as IPFS tools export, is an unnamed head.

    Without `read_pages`, no block is read, and lists that are too long to be inline count as empty.
    """
    names: dict[str, Link] = {}
    lists: dict[str, list[Link]] = {key: [] for key in _LISTS}
    for root, node in roots.items():
        if type(node) is not dict or not node.keys() & {"manifest", "gradstore"}:
            raise _no_history(root, database.where)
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
                if type(stored := node.get(key, [])) is list or read_pages:
                    links += [typed(link, Link) for link in StoredList(database, stored).items()]
    return Manifest(names, **{key: list(dict.fromkeys(links)) for key, links in lists.items()})


class ManifestDatabase(ExternalDatabase):
    """An external database whose refs, expired versions and outlines are listed in manifests."""

    def reset(self) -> None:
        super().reset()
        self.refs: dict[str, Link] = {}
        self.requires: list[Link] = []
        self._expired: set[Link] = set()

    def load_manifest(self, roots: Sequence[Link]) -> Manifest:
        check_roots(roots, self.where)
        manifest = parse_manifest(self, {root: self.node(root) for root in roots})
        self.refs |= manifest.refs
        self.heads += manifest.heads
        self.requires += manifest.requires
        self._expired.update(manifest.expired)
        self.outlines |= {link: bytes(self.read_block(link)) for link in manifest.outlines}
        for link in manifest.outlines:
            self.cache.pop(link)
        return manifest

    def tip(self, name: str) -> Link | None:
        return self.refs.get(name)

    def ref_names(self) -> list[str]:
        return list(self.refs)

    def is_expired(self, version: Link) -> bool:
        return version in self._expired

    def borrow(self, links: Sequence[Link], use: Callable[[list[memoryview]], T]) -> T:
        for link in links:
            if link in self.outlines:  # the node exists, but its blocks do not, so it must not pass for a version
                raise BadBlockError(link, f"left out of {self.where}")
        return super().borrow(links, use)
