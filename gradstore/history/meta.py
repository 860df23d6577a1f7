"""A version's meta: a small dict of plain values, kept in the version node itself."""

from collections.abc import Mapping
from typing import Any

from gradstore.errors import InvalidInputError, LimitError, parsing
from gradstore.ipld import dagcbor
from gradstore.values import scalars
from gradstore.values.names import Path, plain_name
from gradstore.values.schema import MAX_NESTING

MAX_META_BYTES = 1 << 18


def encode_meta(meta: Mapping[Any, Any]) -> Any:
    """`meta` as IPLD data. An array of one element, such as a loss, becomes a Python number."""
    if not isinstance(meta, Mapping):
        raise InvalidInputError(f"meta must be a dict, not {type(meta).__name__}")
    data = _encode(meta, ())
    if (size := len(dagcbor.encode(data))) > MAX_META_BYTES:
        raise LimitError(f"meta takes {size} bytes, over the limit of {MAX_META_BYTES}; make it an attachment")
    return data


def decode_meta(data: Any) -> dict[Any, Any]:
    with parsing("a version's meta"):
        return dict(_decode(data))


def _encode(value: Any, path: Path) -> Any:
    if len(path) > MAX_NESTING:
        raise LimitError(f"meta contains itself, or is nested more than {MAX_NESTING} deep")
    if isinstance(value, Mapping):
        if wrong := [key for key in value if not isinstance(key, str | int)]:
            raise InvalidInputError(f"the key {wrong[0]!r} in meta is neither a str nor an int")
        return {"dict": [_encode(item, (*path, key)) for key in value for item in (key, value[key])]}
    if isinstance(value, list | tuple):
        items = [_encode(item, (*path, index)) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if getattr(value, "is_meta", False):
        raise InvalidInputError(f"cannot store {plain_name(path)!r} in meta: it holds no data")
    is_number = hasattr(value, "item") and all(size == 1 for size in getattr(value, "shape", [0]))
    if scalar := scalars.as_scalar(value.item() if is_number else value):
        return scalars.encode(scalar[0])
    way_out = "make it an attachment" if hasattr(value, "shape") else "convert it to a string or a number"
    raise InvalidInputError(f"cannot store {plain_name(path)!r} in meta: its type is {type(value).__name__}; {way_out}")


def _decode(data: Any) -> Any:
    """By exact types, not by `match`, which is slower: `table` decodes the meta of a whole run."""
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
