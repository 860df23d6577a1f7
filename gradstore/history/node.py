"""Version nodes: parse them, follow their links, and build new ones. docs/format.md lists the fields."""

from collections.abc import Mapping, Sequence
from typing import Any

from blake3 import blake3

from gradstore.blocks.database import FORMAT, BadBlockError, Database, check_format
from gradstore.errors import CorruptError, NotFoundError, natural, parsing, typed
from gradstore.history.arguments import brief
from gradstore.history.content import Content
from gradstore.history.version_records import EXPIRED, OUTLINES, is_unexpired
from gradstore.ipld import dagcbor
from gradstore.ipld.link import Link
from gradstore.runtime.lazy import lazy
from gradstore.values.names import suggestion

MAX_STEP = (1 << 53) - 1
MAX_PARENTS = 4096
MAX_ATTACHMENTS = 256
TAPE, TAPE_SHARED = "tape", "tape_shared"


class Node:
    """A stored version. The constructor reads and validates one block; the rest is read on demand."""

    def __init__(self, database: Database, link: Link, outline: bytes | None = None) -> None:
        self.database = database
        self.link = link
        self.is_outline = outline is not None
        """True if a partial history leaves this version out, so that the store has only its node."""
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
        """The version's value under the key None, and its attachments by name."""
        return {None: self.value, **self.attachments}  # type: ignore[dict-item]

    @lazy
    def tape_attachments(self) -> list[str]:
        """The attachments that hold a recorded step's tapes. On a version that `put` wrote, they are the user's."""
        fields = self.fields["attachments"] if self.attachments else {}
        is_recorded = "marks" in fields and fields["marks"].get("chained")
        return [name for name in fields if is_recorded and name.partition(".")[0] in (TAPE, TAPE_SHARED)]

    @lazy
    def taped_names(self) -> set[str]:
        """The gradients that the step's tapes rebuild."""
        shared = [self.attachments[name] for name in self.tape_attachments if name.startswith(TAPE_SHARED)]
        with parsing("the tape of step", self.step):
            return {name for each in shared for name in typed(each.scalars[0], str).split("\0")}

    def content(self, attachment: str | None, where: str) -> Content:
        """The version's value, or the named attachment. `where` names the version in the error message."""
        if attachment is None:
            return self.value
        if not isinstance(attachment, str) or attachment not in self.attachments:
            hint = suggestion(attachment, self.attachments) if isinstance(attachment, str) else ""
            raise NotFoundError(f"{where} has no attachment {brief(attachment)}{hint}")
        return self.attachments[attachment]

    def to_bytes(self) -> bytes:
        return dagcbor.encode(self.fields)

    def parent(self) -> "Node | None":
        """The first parent, unless a partial history leaves it out."""
        return parent if self.parents and not (parent := self.ancestor(self.parents[0])).is_outline else None

    def skip_ancestor(self) -> "Node":
        """The ancestor at `skip_height`, or its outline."""
        return self.ancestor(self.skip_target())

    def skip_target(self) -> Link:
        """The link to the ancestor at `skip_height`. A node omits `skip` if that ancestor is its first parent."""
        if not self.skip and not self.parents:
            raise CorruptError(f"version {self.link} has no parent, but its descendants' heights require one")
        return self.skip or self.parents[0]

    def linked_versions(self) -> list[Link]:
        """The versions that the store must keep, complete or as outlines, while it has this one."""
        if self.is_outline:
            return [self.skip_target()] if self.parents else []
        return [self.skip, *self.parents] if self.skip else self.parents

    def is_boundary(self) -> bool:
        """Whether a partial history leaves out any of its parents."""
        return self.database.records(OUTLINES.may_exist) and any(
            self.ancestor(each).is_outline for each in self.parents
        )

    def is_expired(self) -> bool:
        """Not cached, since `expire` or a pull can change the answer."""
        return self.database.records(lambda records: bool(EXPIRED.get(records, self.link)))

    def has_payload(self) -> bool:
        return self.database.read(lambda view: has_payload(view, self.link))

    def ancestor(self, link: Link) -> "Node":
        """Read one of `linked_versions`."""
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
    return Node(database, link)  # raises again, unless a pull has just replaced the outline


def has_payload(database: Database, version: Link) -> bool:
    """Whether the version is present and has not expired, in which case all of its blocks are present too."""
    return database.records(lambda records: is_unexpired(records, version)) and database.has(version)


def check_present(database: Database, version: Link) -> None:
    """Call this after finding a block missing: gc deletes a version before its blocks, and that is not damage."""
    if not database.has(version):
        raise NotFoundError(f"version {version} has been dropped, and gc has removed it") from None


def skip_height(height: int) -> int:
    """The height that a skip link points to: `height` minus the last term of its skew-binary representation."""
    rest = term = height
    while rest:
        term = (1 << (rest + 1).bit_length() - 1) - 1
        rest -= term
    return height - term


def skip_link(parent: Node) -> Link | None:
    """The `skip` field for a child of `parent`: two skips back from `parent`, or None if it would be `parent`."""
    if skip_height(parent.height + 1) == parent.height:
        return None
    return parent.skip_ancestor().skip_target()


def history_digest(parent: Node | None, step: int, value: Any, attachments: Mapping[str, Any]) -> bytes:
    """Hash a step onto its parent's history digest. Codecs, meta and unchained attachments do not affect it."""
    chained = {name: field["digest"] for name, field in attachments.items() if field.get("chained")}
    return blake3(dagcbor.encode([parent.history if parent else None, step, value["digest"], chained])).digest()


def check_lineage(node: Node, parent: Node | None, skip: Link | None) -> None:
    """Check the fields that derive from the first parent. `skip` is `skip_link(parent)`."""
    with parsing("version", node.link):
        history = history_digest(parent, node.step, node.fields["value"], node.fields.get("attachments", {}))
    checks = {
        "step": not parent or node.step > parent.step,
        "height": node.height == (parent.height + 1 if parent else 0),
        "skip link": node.skip == skip,
        "history digest": node.history == history,
    }
    if wrong := [field for field, is_right in checks.items() if not is_right]:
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
    # Kubo follows links depth first, in encoded key order. "skip" sorts before "parents", which keeps that shallow.
    optional = {"skip": parent and skip_link(parent), "meta": meta, "attachments": attachments}
    return node | {key: field for key, field in optional.items() if field}
