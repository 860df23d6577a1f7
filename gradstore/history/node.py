"""Version nodes: read one, and build one on its parents."""

from collections.abc import Mapping, Sequence
from typing import Any

from blake3 import blake3

from gradstore.blocks.database import FORMAT, Database
from gradstore.errors import CorruptError, FormatVersionError, NotFoundError, natural, parsing, typed
from gradstore.history import expiry
from gradstore.history.content import Content
from gradstore.ipld import dagcbor
from gradstore.ipld.link import Link
from gradstore.runtime.lazy import lazy
from gradstore.values.names import suggestion

MAX_STEP = (1 << 53) - 1
MAX_PARENTS = 4096
MAX_ATTACHMENTS = 256


class Node:
    """A version as it is stored. Making one reads a single block."""

    def __init__(self, database: Database, link: Link) -> None:
        self.database = database
        self.link = link
        self.fields = fields = database.node(link)
        if type(fields) is not dict or "gradstore" not in fields:
            raise NotFoundError(f"{link} is a block of this store, but not a version")
        with parsing("version", link):
            if natural(fields["gradstore"]) > FORMAT:
                raise FormatVersionError(
                    f"version {link} has format {fields['gradstore']}, and this release reads up to {FORMAT}; "
                    "upgrade gradstore"
                )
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

    def parent(self) -> "Node | None":
        """The first parent."""
        return self._ancestor(self.parents[0]) if self.parents else None

    def far(self) -> "Node":
        """The ancestor at `skip_height`. A node leaves `skip` out where that is its first parent."""
        with parsing("version", self.link):
            return self._ancestor(self.skip or self.parents[0])

    def is_expired(self) -> bool:
        """As of now, for it may change."""
        return self.database.records(lambda records: expiry.is_expired(records, self.link))

    def has_payload(self) -> bool:
        """Whether it is still here, and has not expired. Then so is all that it leads to."""
        return self.database.read(lambda view: expiry.has_payload(view.held, self.link) and view.has(self.link))

    def _ancestor(self, link: Link) -> "Node":
        try:
            return Node(self.database, link)
        except CorruptError:
            check_present(self.database, self.link)
            raise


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
    far = parent.far()
    with parsing("version", far.link):
        return far.skip or far.parents[0]


def history_digest(parent: Node | None, step: int, value: Any, attachments: Mapping[str, Any]) -> bytes:
    """Chains what was computed, whatever its codec. Meta and unchained attachments stay out."""
    chained = {name: field["digest"] for name, field in attachments.items() if field.get("chained")}
    return blake3(dagcbor.encode([parent.history if parent else None, step, value["digest"], chained])).digest()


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
