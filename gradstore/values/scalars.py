"""Encode Python scalars as IPLD data, without loss.

DAG-CBOR has no NaN, some of its readers turn 1.0 into 1, and its text must be valid UTF-8. So floats, large
integers and invalid text become a map with one key, the type's name, and bytes as its value.
"""

import struct
from typing import Any

from gradstore.errors import typed

Scalar = bool | int | float | complex | str | bytes | None


def as_scalar(value: object) -> tuple[Scalar] | None:
    """`value` converted to its built-in type, in a tuple since None is a scalar too. None if it is not a scalar."""
    if value is None or isinstance(value, bool):
        return (value,)
    if isinstance(value, str):
        return (str.__str__(value),)  # str() would give an enum member's name
    if isinstance(value, bytes | bytearray):
        return (bytes(value),)
    if isinstance(value, int):
        return (int(value),)
    if isinstance(value, float):
        return (float(value),)
    return (complex(value),) if isinstance(value, complex) else None


def encode(value: Scalar) -> Any:
    if isinstance(value, float):
        return {"float": struct.pack("<d", value)}
    if isinstance(value, complex):
        return {"complex": struct.pack("<dd", value.real, value.imag)}
    if isinstance(value, int) and abs(value) >= 1 << 53:
        return {"int": value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)}
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            return {"str": value.encode(errors="surrogatepass")}
    return value


def decode(data: Any) -> Scalar:
    if data is None or isinstance(data, int | str | bytes):
        return data
    [(kind, packed)] = data.items()
    match kind, len(typed(packed, bytes)):
        case "float", 8:
            return float(struct.unpack("<d", packed)[0])
        case "complex", 16:
            return complex(*struct.unpack("<dd", packed))
        case "int", _:
            return int.from_bytes(packed, "little", signed=True)
        case "str", _:
            return str(packed, "utf-8", "surrogatepass")
    raise ValueError(f"a scalar of the kind {kind!r}")
