"""`Version`: the public, read-only description of a stored version."""

from collections.abc import Mapping
from typing import Any, NoReturn

from multiformats import CID

from gradstore.blocks.database import Database
from gradstore.errors import CorruptError, InvalidInputError
from gradstore.history.content import Content, TensorInfo
from gradstore.history.meta import decode_meta
from gradstore.history.node import Node, check_present
from gradstore.runtime.forks import no_fork
from gradstore.runtime.lazy import lazy
from gradstore.runtime.reprs import ByName
from gradstore.runtime.text import counted


def _tensors(node: Node, content: Content) -> Mapping[str, TensorInfo]:
    with no_fork():
        try:
            return content.tensors
        except CorruptError:
            check_present(node.database, node.link)
            raise


class AttachmentInfo:
    """An attachment's `digest` and `tensors`, available without decoding it."""

    def __init__(self, node: Node, content: Content) -> None:
        self._node, self._content = node, content
        self.digest = content.digest.hex()

    @lazy
    def tensors(self) -> Mapping[str, TensorInfo]:
        return _tensors(self._node, self._content)

    def __getstate__(self) -> dict[str, Any]:
        return {"digest": self.digest, "tensors": self.tensors}

    def __repr__(self) -> str:
        tensors = f", {counted(len(self.tensors), 'tensor')}" if "tensors" in vars(self) else ""
        return f"<AttachmentInfo {self.digest[:8]}{tensors}>"


class Version:
    """One step of a history, as returned by `Store.info` and `Store.log`. It can be passed wherever a revision can.

    Tensors, attachments and expiry state are read from the store on first use, and then cached. Pickling reads
    them all, so the copy needs no store.

    >>> [(version.step, version.meta["loss"]) for version in store.log("run")]
    """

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
        """The number of ancestors along first parents."""
        return self._node.height

    @lazy
    def meta(self) -> dict[Any, Any]:
        return decode_meta(self._node.fields["meta"]) if "meta" in self._node.fields else {}

    @property
    def digest(self) -> str:
        """A hash of the value. It does not depend on the codec, the order of dict keys or the machine."""
        return self._node.value.digest.hex()

    @property
    def history_digest(self) -> str:
        """A hash of the steps and values of this version and of all its ancestors along first parents."""
        return self._node.history.hex()

    @lazy
    def tensors(self) -> Mapping[str, TensorInfo]:
        return _tensors(self._node, self._node.value)

    @lazy
    def attachments(self) -> Mapping[str, AttachmentInfo]:
        node = self._node
        return ByName({name: AttachmentInfo(node, each) for name, each in node.attachments.items()})

    @property
    def taped(self) -> bool:
        """Whether the step's gradients are kept as the computation that made them. See `trust_tapes`."""
        return bool(self._node.tape_attachments)

    @lazy
    def expired(self) -> bool:
        """Whether `expire` has released the version's payload."""
        return self._node.is_expired()

    @lazy
    def boundary(self) -> bool:
        """Whether a partial history begins here: a transfer with `depth` left out a parent of this version."""
        return self._node.is_boundary()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Version) and self._node.link == other._node.link

    def __hash__(self) -> int:
        return hash(self._node.link)

    def __getstate__(self) -> dict[str, Any]:
        loaded = {name: getattr(self, name) for name in ("expired", "boundary", "tensors", "attachments")}
        return loaded | {"link": self._node.link, "node": self._node.to_bytes()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._node = Node(_NoDatabase("no store"), state.pop("link"), state.pop("node"))
        vars(self).update(state)

    def __str__(self) -> str:
        return str(self._node.link)

    def __repr__(self) -> str:
        loss = f", loss {loss:.4g}" if isinstance(loss := self.meta.get("loss"), float) else ""
        return f"<Version {str(self)[-8:]} at step {self.step}{loss}>"


class _NoDatabase(Database):
    """Stands in for the store of a `Version` that was unpickled."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise InvalidInputError("an unpickled Version has no store; pass it to `store.info` to look it up again")

    borrow = size = records = _refuse


def node_of(version: Version) -> Node:
    return version._node


def loaded_version(node: Node) -> Version:
    """A `Version` with every lazy attribute loaded, so that it stays usable after the store is closed."""
    version = Version(node)
    _ = version.expired, version.boundary, version.tensors
    _ = [attachment.tensors for attachment in version.attachments.values()]
    return version
