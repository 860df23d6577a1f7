"""A version's meta: a small dict of plain values, stored inside the version node."""

from collections.abc import Mapping
from typing import Any

from gradstore.errors import InvalidInputError, LimitError, parsing
from gradstore.ipld import dagcbor
from gradstore.values import scalars
from gradstore.values.names import Path, plain_name
from gradstore.values.schema import MAX_NESTING

MAX_META_BYTES = 1 << 18


def encode_meta(meta: Mapping[Any, Any]) -> Any:
    """Convert `meta` to IPLD data. An array of one element, such as a loss, becomes a Python number."""
    if not isinstance(meta, Mapping):
        raise InvalidInputError(f"meta must be a dict, not {type(meta).__name__}")
    least_bytes = 0  # a running lower bound on the encoded size, so that a huge meta is refused early

    def encode(value: Any, path: Path) -> Any:
        nonlocal least_bytes
        _check_size(least_bytes := least_bytes + 1 + _content_bytes(value))
        if len(path) > MAX_NESTING:
            raise LimitError(f"meta contains itself, or is nested more than {MAX_NESTING} deep")
        if isinstance(value, Mapping):
            return {"dict": [encode(item, (*path, _checked_key(key))) for key in value for item in (key, value[key])]}
        if isinstance(value, list | tuple):
            items = [encode(item, (*path, index)) for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        return _encode_leaf(value, path)

    data = encode(meta, ())
    _check_size(len(dagcbor.encode(data)))
    return data


def _content_bytes(value: object) -> int:
    if isinstance(value, int):
        return value.bit_length() // 8
    return len(value) if isinstance(value, (str, bytes, bytearray)) else 0


def _check_size(size: int) -> None:
    if size > MAX_META_BYTES:
        raise LimitError(f"meta takes more than the limit of {MAX_META_BYTES} bytes; make it an attachment")


def _checked_key(key: object) -> str | int:
    if not isinstance(key, str | int):
        raise InvalidInputError(f"the key {key!r:.80} in meta is neither a str nor an int")
    return key


def _encode_leaf(value: Any, path: Path) -> Any:
    if getattr(value, "is_meta", False):  # a tensor on PyTorch's "meta" device
        raise InvalidInputError(f"cannot store {plain_name(path)!r} in meta: it holds no data")
    is_number = hasattr(value, "item") and all(size == 1 for size in getattr(value, "shape", [0]))
    if scalar := scalars.as_scalar(value.item() if is_number else value):
        return scalars.encode(scalar[0])
    hint = "make it an attachment" if hasattr(value, "shape") else "convert it to a string or a number"
    raise InvalidInputError(f"cannot store {plain_name(path)!r} in meta: its type is {type(value).__name__}; {hint}")


def decode_meta(data: Any) -> dict[Any, Any]:
    with parsing("a version's meta"):
        return dict(_decode(data))


def _decode(data: Any) -> Any:
    # Exact type checks are faster than `match`, which matters because `table` decodes the meta of a whole run.
    if type(data) is str:
        return data
    if type(data) is list:
        return list(map(_decode, data))
    if type(data) is dict and "dict" in data:
        items = map(_decode, data["dict"])
        return dict(zip(items, items, strict=True))
    if type(data) is dict and "tuple" in data:
        return tuple(map(_decode, data["tuple"]))
    return scalars.decode(data)
