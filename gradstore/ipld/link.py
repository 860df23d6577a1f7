"""Links: CIDs as their bytes. A `multiformats.CID` costs 100 µs to make, so only the API uses those.

Each public way to make one also leaves tracebacks in reference cycles, which keep the caller's frames, and so its
tensors, alive until the next collection.
"""

import base64
import copyreg
import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

from blake3 import blake3
from multiformats import CID

MAX_BLOCK_BYTES = 1 << 20
LINK_BYTES = 36
MAX_FOREIGN_LINK_BYTES = 256
_TEXT_LENGTHS = range(24, 2 + 8 * MAX_FOREIGN_LINK_BYTES)  # of a CID, down to base 2; decoding takes quadratic time

# CID version 1, the block's codec, the hash function, and the digest's 32 bytes.
_NODE = b"\x01\x71\x12\x20"  # dag-cbor, SHA-256
_RAW = b"\x01\x55\x1e\x20"  # raw, BLAKE3
_FORMAT_1_RAW = b"\x01\x55\x12\x20"  # raw, SHA-256

HASHES: dict[int, Callable[[Any], Any]] = {0x12: hashlib.sha256, 0x1E: blake3}
"""By multihash code."""

# A CID holds its hash function, which does not pickle; yet workers must be able to return what `put` gave them.
copyreg.pickle(CID, lambda cid: (CID.decode, (str(cid),)))


class Link(NamedTuple):
    """The address of a block."""

    binary: bytes

    @staticmethod
    def to_raw(data: bytes) -> "Link":
        return Link(_RAW + blake3(data).digest())

    @staticmethod
    def to_node(data: bytes) -> "Link":
        return Link(_NODE + hashlib.sha256(data).digest())

    @staticmethod
    def of(cid: CID) -> "Link":
        is_ours = cid.version == 1 and cid.codec.code == _NODE[1]
        return Link(_NODE[:2] + cid.digest if is_ours else bytes(cid))

    @staticmethod
    def parse(text: str) -> "Link | None":
        """The CID that `text` spells in any multibase, if it does."""
        if len(text) == 59 and text.startswith("bafyrei"):
            try:
                link = Link(base64.b32decode(text[1:].upper() + "======"))
            except ValueError:
                return None
            return link if str(link) == text else None
        return _parsed(text) if len(text) in _TEXT_LENGTHS else None

    @staticmethod
    def checked(binary: bytes) -> "Link":
        """A link that was read from a block. It raises ValueError unless that is a CID."""
        if not Link(binary).is_native:
            try:
                is_cid = len(binary) <= MAX_FOREIGN_LINK_BYTES and bytes(CID.decode(binary)) == binary
            except Exception:  # as in `_parsed`
                is_cid = False
            if not is_cid:
                raise ValueError("a link is no CID")
        return Link(binary)

    @property
    def is_native(self) -> bool:
        """Whether it is one of the kinds of CID that a history holds."""
        return len(self.binary) == LINK_BYTES and self.binary[:4] in (_NODE, _RAW, _FORMAT_1_RAW)

    @property
    def is_node(self) -> bool:
        return self.binary.startswith(_NODE)

    @property
    def digest(self) -> bytes:
        return self.binary[4:]

    def as_raw(self) -> "Link":
        """The link to the same bytes as a raw block."""
        return Link(_RAW[:2] + self.binary[2:])

    def matches(self, data: bytes | memoryview) -> bool:
        """Whether `data` is the block that this link names."""
        return self.is_native and HASHES[self.binary[2]](data).digest() == self.digest

    def cid(self) -> CID:
        """The link as the API gives it."""
        if not self.is_node:
            return cid.set(base="base32") if (cid := CID.decode(self.binary)).version else cid
        return _node_cid(self.binary[2:])

    def __str__(self) -> str:
        return _text(self.binary) if self.binary[0] == 1 else str(self.cid())  # version 0 has only base58


Block = tuple[Link, bytes | memoryview]


@lru_cache(256)  # a put spells its own CID and its parent's in several keys, and b32encode is plain Python
def _text(binary: bytes) -> str:
    return "b" + base64.b32encode(binary).decode().rstrip("=").lower()


@lru_cache(256)  # a loop names the same long ref at each step
def _parsed(text: str) -> Link | None:
    try:
        return Link.of(CID.decode(text))
    except Exception:  # multiformats has no one error type for text that is no CID
        return None


def _cid_maker() -> Callable[[bytes], CID]:
    """From a node's multihash: by multiformats' private constructor, as long as that agrees with the public one."""
    public = partial(CID, "base32", 1, "dag-cbor")
    model = public(_NODE[2:] + bytes(32))
    with suppress(Exception):
        private = partial(CID._new_instance, CID, model.base, 1, model.codec, model.hashfun)
        if repr(private(model.digest)) == repr(model):
            return private
    return public


_node_cid = _cid_maker()
