"""Short reprs for results, which a notebook prints whole."""

from collections.abc import Mapping
from dataclasses import fields
from itertools import islice
from typing import Any, NoReturn, TypeVar

from multiformats import CID

from gradstore.runtime.text import shortened, size

V = TypeVar("V")

SHOWN_ITEMS = 3


def short_repr(result: Any, *names: str) -> str:
    """The named attributes of `result` or, for a dataclass, all fields that are not at their defaults.

    A dataclass can use it as `__repr__ = short_repr`. Long collections are cut, and byte counts get a unit.
    """
    shown = names or [each.name for each in fields(result) if each.repr and getattr(result, each.name) != each.default]
    return f"<{type(result).__name__} {', '.join(f'{name}={_text(getattr(result, name), name)}' for name in shown)}>"


def _text(value: Any, name: str = "") -> str:
    if isinstance(value, CID):
        return str(value)[-8:]
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, int) and name.endswith("_bytes"):
        return "-" * (value < 0) + size(abs(value))
    if isinstance(value, Mapping):
        items = [f"{_text(key)}: {_text(item)}" for key, item in islice(value.items(), SHOWN_ITEMS)]
        return f"{{{_with_count(items, len(value))}}}"
    if isinstance(value, list | tuple):
        most = len(value) if name == "shape" else SHOWN_ITEMS
        return f"[{_with_count(list(map(_text, value[:most])), len(value))}]"
    return repr(shortened(value, 80) if isinstance(value, str) else value)


def _with_count(items: list[str], total: int) -> str:
    return ", ".join(items) + (f", and {total - len(items):,} more" if total > len(items) else "")


class ByName(dict[str, V]):
    """A read-only dict with a short repr. Unlike a `MappingProxyType`, it can be pickled."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("this mapping is read-only; copy it with dict()")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return ByName, (dict(self),)

    def __repr__(self) -> str:
        return _text(self)
