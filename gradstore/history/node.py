"""Version nodes: read one, and build one on its parents."""

from collections.abc import Mapping, Sequence
from typing import Any

from blake3 import blake3

from gradstore.blocks.database import FORMAT, BadBlockError, Database, check_format
from gradstore.errors import CorruptError, NotFoundError, natural, parsing, typed
from gradstore.history.content import Content
from gradstore.history.version_records import EXPIRED, OUTLINES, is_unexpired
from gradstore.ipld import dagcbor
from gradstore.ipld.link import Link
from gradstore.runtime.lazy import lazy
from gradstore.values.names import suggestion

MAX_STEP = (1 << 53) - 1
MAX_PARENTS = 4096
MAX_ATTACHMENTS = 256


class Node:
    """A version as it is stored. Making one reads a single block."""

    def __init__(self, database: Database, link: Link, outline: bytes | None = None) -> None:
        self.database = database
        self.link = link
        self.is_outline = outline is not None
        """If so, a partial history leaves this version out, and nothing but its node is here."""
        self.fields = fields = dagcbor.decode_own(database.get(link) if outline is None else outline)
        if type(fields) is not dict or "gradstore" not in fields:
            raise NotFoundError(f"{link} is a block of this store, but not a version")
        with parsing("version", link):
            check_format(natural(fields["gradstore"]), "version", link)
            self.step, self.height = natural(fields["step"]), natural(fields["height"])
            self.parents: list[Link] = [typed(parent, Link) for parent in fields["parents"]]
            if len(self.parents) > MAX_PARENTS or self.step > MAX_STEP or self.height > self.step:
                raise ValueError("too many parents, or too large a step or height")
            self.skip = typed(fields["skip"], Link) if "skip" in fields else None
            self.history = typed(fields["history"], bytes)
            self.value = Content(database, fields["value"])

    @lazy
    def attachments(self) -> dict[str, Content]:
        with parsing("version", self.link):
            fields = self.fields.get("attachments", {})
            if len(fields) > MAX_ATTACHMENTS:
                raise ValueError("too many attachments")
            return {typed(name, str): Content(self.database, field) for name, field in fields.items()}

    @property
    def contents(self) -> dict[str | None, Content]:
        """Its own value under None, and its attachments by name."""
        return {None: self.value, **self.attachments}  # type: ignore[dict-item]

    def content(self, attachment: str | None, where: str) -> Content:
        """The version's own value, or the named attachment."""
        if attachment is None:
            return self.value
        if not isinstance(attachment, str) or attachment not in self.attachments:
            raise NotFoundError(
                f"{where} has no attachment {attachment!r}{suggestion(str(attachment), self.attachments)}"
            )
        return self.attachments[attachment]

    def to_bytes(self) -> bytes:
        return dagcbor.encode(self.fields)

    def parent(self) -> "Node | None":
        """The first parent, unless a partial history leaves it out."""
        return parent if self.parents and not (parent := self.ancestor(self.parents[0])).is_outline else None

    def far(self) -> "Node":
        """The ancestor at `skip_height`, or its outline."""
        return self.ancestor(self.far_link())

    def far_link(self) -> Link:
        """A node leaves `skip` out where that is its first parent."""
        if not self.skip and not self.parents:
            raise CorruptError(f"version {self.link} has no parent, which its descendants' heights call for")
        return self.skip or self.parents[0]

    def leads_to(self) -> list[Link]:
        """The versions that must be here, whole or as outlines, for as long as this one is."""
        if self.is_outline:
            return [self.far_link()] if self.parents else []
        return [self.skip, *self.parents] if self.skip else self.parents

    def is_boundary(self) -> bool:
        """Whether a partial history leaves out any of its parents."""
        return self.database.records(OUTLINES.may_exist) and any(
            self.ancestor(each).is_outline for each in self.parents
        )

    def is_expired(self) -> bool:
        """As of now, for it may change."""
        return self.database.records(lambda records: bool(EXPIRED.get(records, self.link)))

    def has_payload(self) -> bool:
        """Whether it is still here, and has not expired. Then so is all that it leads to."""
        return self.database.read(
            lambda view: view.records(lambda records: is_unexpired(records, self.link)) and view.has(self.link)
        )

    def ancestor(self, link: Link) -> "Node":
        """One of those that it leads to."""
        try:
            return node_or_outline(self.database, link)
        except CorruptError:
            if not self.is_outline:
                check_present(self.database, self.link)
            raise


def node_or_outline(database: Database, link: Link) -> Node:
    try:
        return Node(database, link)
    except BadBlockError:
        if outline := database.records(lambda records: OUTLINES.get(records, link)):
            return Node(database, link, outline)
    return Node(database, link)  # it fails again, unless a pull has just brought it


def check_present(database: Database, version: Link) -> None:
    """gc deletes a version before all that it leads to. So where it is gone, a missing block is no damage."""
    if not database.has(version):
        raise NotFoundError(f"version {version} has been dropped, and gc has removed it") from None


def skip_height(height: int) -> int:
    """Where a version's skip link leads: its height less the last term of that height's skew-binary form."""
    rest = term = height
    while rest:
        term = (1 << (rest + 1).bit_length() - 1) - 1
        rest -= term
    return height - term


def skip_link(parent: Node) -> Link | None:
    """The skip link of a child of `parent`: none, or the skip of the parent's skip."""
    if skip_height(parent.height + 1) == parent.height:
        return None
    return parent.far().far_link()


def history_digest(parent: Node | None, step: int, value: Any, attachments: Mapping[str, Any]) -> bytes:
    """Chains what was computed, whatever its codec. Meta and unchained attachments stay out."""
    chained = {name: field["digest"] for name, field in attachments.items() if field.get("chained")}
    return blake3(dagcbor.encode([parent.history if parent else None, step, value["digest"], chained])).digest()


def check_lineage(node: Node, parent: Node | None, skip: Link | None) -> None:
    """The fields that follow from a version's first parent must do so. `skip` is that parent's `skip_link`."""
    with parsing("version", node.link):
        history = history_digest(parent, node.step, node.fields["value"], node.fields.get("attachments", {}))
    checks = {
        "step": not parent or node.step > parent.step,
        "height": node.height == (parent.height + 1 if parent else 0),
        "skip link": node.skip == skip,
        "history digest": node.history == history,
    }
    if wrong := [field for field, holds in checks.items() if not holds]:
        raise CorruptError(f"its {' and '.join(wrong)} cannot follow from its parent")


def build_node(
    parents: Sequence[Node], step: int, meta: Any, value: Any, attachments: dict[str, Any]
) -> dict[str, Any]:
    parent = parents[0] if parents else None
    node = {
        "gradstore": FORMAT,
        "step": step,
        "height": parent.height + 1 if parent else 0,
        "parents": [each.link for each in parents],
        "history": history_digest(parent, step, value, attachments),
        "value": value,
    }
    # Kubo walks links in key order, and only because "skip" sorts before "parents" is its walk shallow.
    optional = {"skip": parent and skip_link(parent), "meta": meta, "attachments": attachments}
    return node | {key: field for key, field in optional.items() if field}
