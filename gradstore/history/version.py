"""Versions, as users see them."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from multiformats import CID

from gradstore.errors import CorruptError
from gradstore.history.content import Content, TensorInfo
from gradstore.history.meta import decode_meta
from gradstore.history.node import Node, check_present
from gradstore.runtime.forks import no_fork
from gradstore.runtime.lazy import lazy


def _tensors(node: Node, content: Content) -> Mapping[str, TensorInfo]:
    with no_fork():
        try:
            return content.tensors
        except CorruptError:
            check_present(node.database, node.link)
            raise


class AttachmentInfo:
    """What is known of an attachment without decoding it."""

    def __init__(self, node: Node, content: Content) -> None:
        self._node, self._content = node, content
        self.digest = content.digest.hex()

    @lazy
    def tensors(self) -> Mapping[str, TensorInfo]:
        return _tensors(self._node, self._content)

    def __repr__(self) -> str:
        return f"<AttachmentInfo {self.digest}>"


class Version:
    """One step of a history. Its tensors, attachments and expiry state are read from the store when first used."""

    def __init__(self, node: Node) -> None:
        self._node = node

    @lazy
    def cid(self) -> CID:
        return self._node.link.cid()

    @lazy
    def parents(self) -> tuple[CID, ...]:
        return tuple(parent.cid() for parent in self._node.parents)

    @property
    def step(self) -> int:
        return self._node.step

    @property
    def height(self) -> int:
        """How many first parents lie behind it."""
        return self._node.height

    @lazy
    def meta(self) -> dict[Any, Any]:
        return decode_meta(self._node.fields["meta"]) if "meta" in self._node.fields else {}

    @property
    def digest(self) -> str:
        """Names the value's content, whatever its codec, dict order or machine."""
        return self._node.value.digest.hex()

    @property
    def history_digest(self) -> str:
        """Names the steps and values of this version and of all its first parents."""
        return self._node.history.hex()

    @lazy
    def tensors(self) -> Mapping[str, TensorInfo]:
        return _tensors(self._node, self._node.value)

    @lazy
    def attachments(self) -> Mapping[str, AttachmentInfo]:
        node = self._node
        return MappingProxyType({name: AttachmentInfo(node, each) for name, each in node.attachments.items()})

    @lazy
    def expired(self) -> bool:
        """Whether `expire` had let its payload go when this was first asked."""
        return self._node.is_expired()

    @lazy
    def boundary(self) -> bool:
        """Whether the history was partial here when this was first asked: the store lacks a parent, and knows it."""
        return self._node.is_boundary()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Version) and self._node.link == other._node.link

    def __hash__(self) -> int:
        return hash(self._node.link)

    def __str__(self) -> str:
        return str(self._node.link)

    def __repr__(self) -> str:
        return f"<Version {self} at step {self.step}>"


def node_of(version: Version) -> Node:
    return version._node


def loaded_version(node: Node) -> Version:
    """A version that has read all it describes, and so outlives its store."""
    version = Version(node)
    _ = version.expired, version.boundary, version.tensors
    _ = [attachment.tensors for attachment in version.attachments.values()]
    return version
