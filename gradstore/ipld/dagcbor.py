"""Strict DAG-CBOR on top of cbor2, whose own canonical mode shortens floats and allows NaN and sets."""

import math
import struct
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import cbor2

from gradstore.errors import CorruptError, InvalidInputError
from gradstore.ipld.link import Link

MAX_DEPTH = 256

_LINK_TAG = 42
_PLAIN = frozenset({str, bytes, bool, type(None), Link})


def encode(node: Any) -> bytes:
    """The canonical DAG-CBOR encoding of `node`. Only exact types are accepted, not their subclasses."""
    if problem := _outside_data_model(node):
        raise InvalidInputError(f"DAG-CBOR cannot hold {problem}")
    try:
        return cbor2.dumps(node, canonical=True, encoders=_ENCODERS)
    except UnicodeEncodeError as error:
        raise InvalidInputError(f"DAG-CBOR cannot hold {error.object!r:.80}, which is not valid Unicode") from None


def encode_bytes_by_name(items: Mapping[str, bytes]) -> bytes:
    """The same as `encode`, and much quicker for a large map that has had the same keys before."""
    return cbor2.dumps({key: items[key] for key in _in_canonical_order(tuple(items))})


@lru_cache(maxsize=4)
def _in_canonical_order(keys: tuple[str, ...]) -> list[str]:
    return list(decode_own(encode(dict.fromkeys(keys))))


def decode(data: bytes) -> Any:
    """Decode `data`, which must be canonical DAG-CBOR."""
    node = decode_own(data)
    if problem := _outside_data_model(node):
        raise CorruptError(f"not DAG-CBOR: it holds {problem}")
    if encode(node) != data:
        raise CorruptError("not DAG-CBOR: the bytes are not the canonical encoding of their content")
    return node


def decode_own(data: bytes) -> Any:
    """`decode` without its check for canonical form, for a block that `encode` made."""
    try:
        return cbor2.loads(
            data, semantic_decoders=_DECODERS, max_depth=MAX_DEPTH, allow_indefinite=False, allow_duplicate_keys=False
        )
    except cbor2.CBORError as error:
        if isinstance(error.__cause__, KeyboardInterrupt | SystemExit | MemoryError):  # cbor2 wraps even these
            raise error.__cause__ from None
        raise CorruptError(f"not DAG-CBOR: {error.__cause__ or error}") from error


def _outside_data_model(node: Any) -> str | None:
    level = [node]
    for _ in range(MAX_DEPTH):
        below: list[Any] = []
        for item in level:
            kind = type(item)
            if kind in _PLAIN:
                continue
            if kind is int:
                if not -(1 << 64) <= item < 1 << 64:
                    return "an integer beyond 64 bits"
            elif kind is list:
                below += item
            elif kind is dict:
                if any(type(key) is not str for key in item):
                    return "a map key that is not a string"
                below += item.values()
            elif kind is not float:
                return f"a value of type {kind.__name__}"
            elif not math.isfinite(item):
                return f"the float {item}"
        if not below:
            return None
        level = below
    return f"more than {MAX_DEPTH} levels of nesting"


def _encode_float(encoder: cbor2.CBOREncoder, value: float) -> None:
    encoder.write(struct.pack(">Bd", 0xFB, value or 0.0))  # DAG-CBOR has no negative zero


def _encode_link(encoder: cbor2.CBOREncoder, link: Link) -> None:
    encoder.encode_semantic(_LINK_TAG, b"\0" + link.binary)


@lru_cache(maxsize=256)  # the chunks of small tensors share a block, and a run's versions share their schema
def _decode_link(value: object, _immutable: bool) -> Link:
    if type(value) is not bytes or value[:2] not in (b"\x00\x01", b"\x00\x12"):
        raise ValueError("a link is not a zero byte and a CID")
    return Link.checked(value[1:])


def _refuse_tag(_value: object, _immutable: bool) -> None:
    raise ValueError(f"a tag other than {_LINK_TAG}")


class _Decoders(dict[int, Callable[..., Any]]):
    """Has a decoder for every tag, so that cbor2 never builds its dates, regular expressions or shared values."""

    def __missing__(self, tag: int) -> Callable[..., Any]:
        return _refuse_tag


_ENCODERS: dict[type, Callable[[cbor2.CBOREncoder, Any], None]] = {
    float: _encode_float,
    Link: _encode_link,
    list: cbor2.CBOREncoder.encode_array,  # otherwise cbor2 calls isinstance, and loses a Ctrl-C there
}
_DECODERS = _Decoders({_LINK_TAG: _decode_link})
