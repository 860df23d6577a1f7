"""Links: CIDs as their bytes. A `multiformats.CID` costs 100 µs to make, so only the API uses those."""

import base64
import copyreg
import hashlib
from functools import lru_cache
from typing import NamedTuple

from multiformats import CID

MAX_BLOCK_BYTES = 1 << 20
LINK_BYTES = 36
MAX_FOREIGN_LINK_BYTES = 256

# CIDv1, the block's codec, sha2-256, 32 bytes
_RAW = b"\x01\x55\x12\x20"
_NODE = b"\x01\x71\x12\x20"
_MODEL = CID("base32", 1, "dag-cbor", _NODE[2:] + bytes(32))

# A CID holds its hash function, which does not pickle; yet workers must be able to return what `put` gave them.
copyreg.pickle(CID, lambda cid: (CID.decode, (str(cid),)))


class Link(NamedTuple):
    """The address of a block."""

    binary: bytes

    @staticmethod
    def to_raw(data: bytes) -> "Link":
        return Link(_RAW + hashlib.sha256(data).digest())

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
        if len(text) < 24:  # too short for a SHA-256 in any base; spares most ref names the slow way
            return None
        try:
            return Link.of(CID.decode(text))
        except Exception:  # multiformats has no one error type for text that is no CID
            return None

    @staticmethod
    def checked(binary: bytes) -> "Link":
        """A link that was read from a block. It raises ValueError unless that is a CID."""
        if len(binary) != LINK_BYTES or binary[:4] not in (_NODE, _RAW):
            try:
                is_cid = len(binary) <= MAX_FOREIGN_LINK_BYTES and bytes(CID.decode(binary)) == binary
            except Exception:  # as in `parse`
                is_cid = False
            if not is_cid:
                raise ValueError("a link is no CID")
        return Link(binary)

    @property
    def is_node(self) -> bool:
        return self.binary.startswith(_NODE)

    @property
    def digest(self) -> bytes:
        return self.binary[4:]

    def as_raw(self) -> "Link":
        """The link to the same bytes as a raw block."""
        return Link(_RAW + self.digest)

    def matches(self, data: bytes | memoryview) -> bool:
        """Whether `data` is the block that this link names."""
        return hashlib.sha256(data).digest() == self.digest

    def cid(self) -> CID:
        """The link as the API gives it."""
        if not self.is_node:
            return cid.set(base="base32") if (cid := CID.decode(self.binary)).version else cid
        # The public constructor's checks leave tracebacks in reference cycles, and those would keep the
        # caller's frames, and so its tensors, alive until the next collection.
        return CID._new_instance(CID, _MODEL.base, 1, _MODEL.codec, _MODEL.hashfun, self.binary[2:])

    def __str__(self) -> str:
        return _text(self.binary) if self.binary[0] == 1 else str(self.cid())  # version 0 has only base58


Block = tuple[Link, bytes | memoryview]


@lru_cache(256)  # a put spells its own CID and its parent's in several keys, and b32encode is plain Python
def _text(binary: bytes) -> str:
    return "b" + base64.b32encode(binary).decode().rstrip("=").lower()
