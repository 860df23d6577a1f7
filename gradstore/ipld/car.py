"""CAR files: write version 1, and read versions 1 and 2 in one pass.

Version 1 is a DAG-CBOR header with the roots, followed by sections of a binary CID and its block. A varint with the
length precedes the header and each section. Version 2 wraps that in a header with its offset, and may add an index.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from gradstore.errors import CorruptError, FormatVersionError, InvalidInputError
from gradstore.ipld import dagcbor
from gradstore.ipld.link import HASHES, Block, Link

MAX_PIECE_BYTES = 8 << 20  # as in go-car

_V2_HEADER = struct.Struct("<16x2Q8x")  # characteristics; the data's offset and size; the index's offset
_SHA256, _IDENTITY = 0x12, 0x00
_HEADER_START = b"\xa2\x65roots"


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


def header(roots: list[Link]) -> bytes:
    data = dagcbor.encode({"roots": roots, "version": 1})
    return _varint(len(data)) + data


def block_start(link: Link, length: int) -> bytes:
    """The start of a block's section: its length and CID."""
    return _varint(len(link.binary) + length) + link.binary


def pieces(root: Link, blocks: Iterable[Block]) -> Iterator[bytes | memoryview]:
    """The bytes of a whole CAR file, in pieces."""
    yield header([root])
    for link, data in blocks:
        yield block_start(link, len(data))
        yield data


def _varint(number: int) -> bytes:
    out = bytearray()
    while number >= 0x80:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*out, number])


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    """The varint at offset `at`, and the offset after it."""
    number = 0
    for count, byte in enumerate(data[at : at + 9]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, at + count + 1
    raise ValueError("a varint has no end")


class Section(NamedTuple):
    link: Link
    data: memoryview
    offset: int
    """The offset of `data` in the file."""
    is_damaged: bool
    """Whether the data do not match the link. Hashes other than SHA-256, BLAKE3 and the identity are not checked."""


class Reader:
    """The constructor reads the header. Iterating yields the sections."""

    def __init__(self, stream: Readable, where: str) -> None:
        self._stream, self._where = stream, where
        self.position = 0
        self._end: int | None = None
        fields = self._header()
        if fields["version"] == 2:
            start, size = _V2_HEADER.unpack(self._take(_V2_HEADER.size))
            if start < self.position:
                raise self._damaged("its data begin inside its header")
            while self.position < start:
                self._take(min(start - self.position, MAX_PIECE_BYTES))
            self._end = start + size
            fields = self._header()
        roots = fields.get("roots")
        if fields["version"] != 1 or type(roots) is not list or any(type(root) is not Link for root in roots):
            raise self._damaged("its header is malformed")
        self.roots: list[Link] = roots

    def __iter__(self) -> Iterator[Section]:
        while self.position != self._end and (length := self._length()):  # a length of 0 begins padding
            if length > MAX_PIECE_BYTES or (self._end is not None and self.position + length > self._end):
                raise self._damaged(f"the block at byte {self.position} claims a length of {length}")
            yield self._section(self.position, self._take(length))

    def _section(self, offset: int, piece: bytes) -> Section:
        try:
            at = 0
            if piece[0] != _SHA256:  # a CID of version 0 is a bare multihash
                version, at = _read_varint(piece, 0)
                _, at = _read_varint(piece, at)
                if version != 1:
                    raise ValueError("it has an unknown version")
            function, at = _read_varint(piece, at)
            size, at = _read_varint(piece, at)
            if (end := at + size) > len(piece):
                raise ValueError("it is longer than its block")
            link = Link.checked(piece[:end])
        except ValueError as error:
            raise self._damaged(f"the CID at byte {offset} is malformed: {error}") from None
        data, digest = memoryview(piece)[end:], piece[at:end]
        found = data if function == _IDENTITY else digest
        if function in HASHES and size <= 32:  # BLAKE3 can give more
            found = HASHES[function](data).digest()[:size]
        return Section(link, data, offset + end, found != digest)

    def _header(self) -> dict[str, object]:
        data = b""
        try:
            if length := self._length():
                data = self._take(min(length, len(_HEADER_START)), may_end=True)
                if length <= MAX_PIECE_BYTES and data[:1] in (b"\xa1", b"\xa2"):
                    data += self._take(length - len(data), may_end=True)
        except CorruptError:
            length = MAX_PIECE_BYTES
        if length is None or (len(data) < length and _HEADER_START.startswith(data[: len(_HEADER_START)])):
            if self.position < 9 or data:
                raise self._cut()
        elif b"roots" in data or b"version" in data:
            return self._header_fields(data)
        raise InvalidInputError(f"{self._where} is not a CAR file")

    def _header_fields(self, data: bytes) -> dict[str, object]:
        try:
            fields = dagcbor.decode_own(data)
        except CorruptError as error:
            raise self._damaged(f"its header is {error}") from None
        if type(fields) is not dict or type(fields.get("version")) is not int:
            raise self._damaged("its header is malformed")
        if fields["version"] > 2:
            raise FormatVersionError(f"{self._where} is a CAR file of version {fields['version']}, not 1 or 2")
        return fields

    def _length(self) -> int | None:
        """The next length prefix, or None at the end of the file."""
        if not (data := self._take(1, may_end=self._end is None)):
            return None
        while data[-1] >= 0x80 and len(data) < 9:
            data += self._take(1)
        try:
            return _read_varint(data, 0)[0]
        except ValueError:
            raise self._damaged(f"the length before byte {self.position} is malformed") from None

    def _take(self, length: int, may_end: bool = False) -> bytes:
        parts, lacking = [], length
        while lacking and (part := self._stream.read(lacking)):  # a pipe may give less than was asked for
            parts.append(part)
            lacking -= len(part)
        self.position += length - lacking
        if lacking and not may_end:
            raise self._cut()
        return b"".join(parts)

    def _cut(self) -> CorruptError:
        return CorruptError(f"{self._where} is cut short: it ends after {self.position} bytes; copy it again")

    def _damaged(self, how: str) -> CorruptError:
        return CorruptError(f"{self._where} is damaged: {how}")
