"""Links: CIDs in binary form. A `multiformats.CID` is slow to create, so only the public API uses those."""

import base64
import copyreg
import hashlib
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from blake3 import blake3
from multiformats import CID

from gradstore.ipld.compat import node_cid

MAX_BLOCK_BYTES = 1 << 20
LINK_BYTES = 36
MAX_FOREIGN_LINK_BYTES = 256
_TEXT_LENGTHS = range(24, 2 + 8 * MAX_FOREIGN_LINK_BYTES)  # in any base; decoding longer text takes quadratic time

# CID version 1, the block's codec, the hash function, and the digest's 32 bytes.
_NODE = b"\x01\x71\x12\x20"  # dag-cbor, SHA-256
_RAW = b"\x01\x55\x1e\x20"  # raw, BLAKE3
_FORMAT_1_RAW = b"\x01\x55\x12\x20"  # raw, SHA-256

HASHES: dict[int, Callable[[Any], Any]] = {0x12: hashlib.sha256, 0x1E: blake3}
"""Hash functions by multihash code."""

# A CID holds its hash function, which does not pickle; but worker processes must be able to return CIDs.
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
        """Parse a CID in any multibase. Returns None if `text` is not a CID."""
        if len(text) == 59 and text.startswith("bafyrei"):
            try:
                link = Link(base64.b32decode(text[1:].upper() + "======"))
            except ValueError:
                return None
            return link if str(link) == text else None
        return _parsed(text) if len(text) in _TEXT_LENGTHS else None

    @staticmethod
    def checked(binary: bytes) -> "Link":
        """Validate a link that was read from a block. Raises ValueError if it is not a CID."""
        if not (link := tuple.__new__(Link, (binary,))).is_native:
            try:
                is_cid = len(binary) <= MAX_FOREIGN_LINK_BYTES and bytes(CID.decode(binary)) == binary
            except Exception:  # as in `_parsed`
                is_cid = False
            if not is_cid:
                raise ValueError("a link is not a CID")
        return link

    @property
    def is_native(self) -> bool:
        """Whether this is a kind of CID that gradstore writes."""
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
        return self.is_native and HASHES[self.binary[2]](data).digest() == self.binary[4:]

    def cid(self) -> CID:
        """The link as a `multiformats.CID`, for the public API."""
        if not self.is_node:
            return cid.set(base="base32") if (cid := CID.decode(self.binary)).version else cid
        return node_cid(self.binary[2:])

    def __str__(self) -> str:
        return _text(self.binary) if self.binary[0] == 1 else str(self.cid())  # version 0 has only base58


Block = tuple[Link, bytes | memoryview]


@lru_cache(256)  # a put formats its own CID and its parent's several times, and b32encode is plain Python
def _text(binary: bytes) -> str:
    return "b" + base64.b32encode(binary).decode().rstrip("=").lower()


@lru_cache(256)  # a loop names the same long ref at each step
def _parsed(text: str) -> Link | None:
    try:
        return Link.of(CID.decode(text))
    except Exception:  # multiformats raises many types of error for invalid text
        return None
