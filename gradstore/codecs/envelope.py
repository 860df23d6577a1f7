"""Bytes that travel without a store: three letters, the format's number, a body and a checksum."""

from blake3 import blake3

from gradstore.errors import CorruptError, FormatVersionError, InvalidInputError

CHECK_BYTES = 8
_FORMAT = b"\x01"


def seal(magic: bytes, *body: bytes) -> bytes:
    data = b"".join([magic, _FORMAT, *body])
    return data + blake3(data).digest(CHECK_BYTES)


def unseal(magic: bytes, data: object, what: str, maker: str) -> memoryview:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InvalidInputError(f"{what} is bytes, not {type(data).__name__}")
    view = memoryview(bytes(data))
    sealed, check = view[:-CHECK_BYTES], view[-CHECK_BYTES:]
    if sealed[: len(magic)] != magic or blake3(sealed).digest(CHECK_BYTES) != check:
        raise CorruptError(f"{what} is cut or damaged, or did not come from {maker}")
    if sealed[len(magic) : len(magic) + 1] != _FORMAT:
        raise FormatVersionError(f"{what} was made by a newer release; upgrade gradstore")
    return sealed[len(magic) + 1 :]
