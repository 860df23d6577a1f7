"""Read a pickle without importing or calling anything that it names, and turn what it describes into plain data."""

import io
import pickle
import pickletools
import re
from collections import Counter, OrderedDict
from collections.abc import Callable
from pathlib import PurePosixPath, PureWindowsPath
from typing import IO, Any, cast

import numpy as np

from gradstore.files import compat
from gradstore.runtime.text import as_text
from gradstore.values.scalars import as_scalar
from gradstore.values.schema import MAX_KEY_LENGTH, MAX_NESTING, MAX_TOKENS, check_token_count

_MAX_DEPTH = MAX_NESTING - 2  # leaves room for the file's name above its tree
_MAPPINGS = {"collections.OrderedDict": OrderedDict, "collections.Counter": Counter, "collections.defaultdict": dict}
_RECORDS = ("argparse.Namespace", "types.SimpleNamespace")


class Call:
    """Notes what a pickle does with a class or function. Each name in a pickle becomes a subclass of this one."""

    name = ""
    args: tuple[Any, ...]
    state: Any
    items: list[tuple[Any, Any]]
    elements: list[Any]

    def __new__(cls, /, *args: Any, **keywords: Any) -> Any:
        match cls.name, *args:
            case "builtins.getattr", type() as outer, str(inner):  # a nested class, before pickle protocol 4
                return _named(f"{cast(Call, outer).name}.{inner}")
        call = super().__new__(cls)
        call.args, call.state, call.items, call.elements = args, None, list(keywords.items()), []
        return call

    def __call__(self, *args: Any) -> "Call":
        return cast(Call, type(self)(self, *args))

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items.append((key, value))

    def append(self, element: Any) -> None:
        self.elements.append(element)

    add = append


def _named(name: str) -> type[Call]:
    return type("Call", (Call,), {"name": name})


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Call]:
        for alias, usual in compat.MODULE_ALIASES.items():
            module = module.replace(alias, usual)
        return _named(f"{module}.{name}")


def unpickle(stream: IO[bytes], persistent_load: Callable[[Any], Any] = Call) -> Any:
    """Read the next pickle of `stream`, as built-in containers, scalars, `Call`s and subclasses of `Call`."""
    start, new_objects = stream.tell(), []
    for count, (opcode, argument, position) in enumerate(pickletools.genops(stream)):
        # The unpickler would allocate a table as large as a PUT's number, and look an EXT code up in this process.
        if opcode.name.startswith("EXT") or (opcode.name.endswith("PUT") and int(argument or 0) > count + 1):
            raise ValueError(f"its pickle has an invalid {opcode.name}")
        if opcode.name == "NEWOBJ":
            new_objects.append(cast(int, position) - start)
    size = stream.tell() - start
    stream.seek(start)
    pickled = io.BytesIO(stream.read(size))
    for position in new_objects:  # NEWOBJ accepts only a real class, and dill builds a script's classes by a call
        pickled.seek(position)
        pickled.write(pickle.REDUCE)
    pickled.seek(0)
    unpickler = _InertUnpickler(pickled, encoding="latin1")
    unpickler.persistent_load = persistent_load  # type: ignore[method-assign]
    return unpickler.load()


class PlainData:
    """Converts the result of `unpickle` to a tree that a store can hold.

    An object becomes a dict of its attributes and items. A path, a dtype or a device becomes text.
    """

    def __init__(self) -> None:
        self.unknown: set[str] = set()
        """What the tree only outlines: the names of classes and functions that have no rule here."""
        self._ancestors: set[int] = set()
        self._outlined: dict[int, Call] = {}
        self._count = 0

    def convert(self, node: Any) -> Any:
        self._count += 1
        check_token_count(self._count)
        if scalar := as_scalar(node):
            return scalar[0]
        if id(node) in self._outlined:  # objects that refer to each other would be repeated without end
            return None
        if id(node) in self._ancestors or len(self._ancestors) >= _MAX_DEPTH:
            self.unknown.add(f"a value that contains itself or is nested {_MAX_DEPTH} deep")
            return None
        if isinstance(node, list | tuple | dict | set) and len(node) > MAX_TOKENS - self._count:
            self.unknown.add(f"a {type(node).__name__} of {len(node):,} items")
            return None
        self._ancestors.add(id(node))
        converted = self.convert_node(node)
        self._ancestors.remove(id(node))
        return converted

    def convert_node(self, node: Any) -> Any:
        match node:
            case dict():
                return self._mapping(list(node.items()))
            case list() | tuple():
                return type(node)(map(self.convert, node))
            case set() | frozenset():
                return self._set(node)
            case memoryview():
                return bytes(node)
            case type() if issubclass(node, Call):
                return str(node.name)
        return self.convert_call(cast(Call, node))

    def convert_call(self, call: Call) -> Any:
        match call.name, *call.args:
            case compat.ENCODE_TEXT, str(text), "latin1":
                return text.encode("latin1")
            case ("builtins.bytes" | "builtins.bytearray", *data):
                return self.convert(data[0]) if data else b""
            case "builtins.complex", float(real), float(imaginary):
                return complex(real, imaginary)
            case (("builtins.set" | "builtins.frozenset"), list(elements)):
                return self._set(elements)
            case ("pathlib.PosixPath" | "pathlib.PurePosixPath" | "pathlib.Path", *parts):
                return str(PurePosixPath(*parts))
            case ("pathlib.WindowsPath" | "pathlib.PureWindowsPath", *parts):
                return str(PureWindowsPath(*parts))
            case "numpy.dtype", str(), *_ if (dtype := _numpy_dtype(call)) is not None:
                return str(dtype)
            case name, *_ if name.startswith("numpy.core.") and (array := self._numpy_array(call)) is not None:
                return array
            case name, *args if name in _MAPPINGS:
                given = args[0] if args and isinstance(args[0], dict | list) else []
                pairs = [*(given.items() if isinstance(given, dict) else given), *call.items]
                mapping = _MAPPINGS[name](self._mapping(pairs))
                attributes = call.state if isinstance(call.state, dict) else {}
                if isinstance(mapping, OrderedDict) and compat.MODULE_VERSIONS in attributes:
                    setattr(mapping, compat.MODULE_VERSIONS, self.convert(attributes[compat.MODULE_VERSIONS]))
                return mapping
        if call.name not in _RECORDS:
            self.unknown.add(call.name)
            self._outlined[id(call)] = call
        return self._object(call)

    def _object(self, call: Call) -> Any:
        states = call.state if isinstance(call.state, tuple) and len(call.state) == 2 else (call.state,)  # with slots
        if all(isinstance(state, dict | None) for state in states):
            fields = [*call.items, *(pair for state in states for pair in (state or {}).items())]
        else:
            fields = [*call.items, ("state", call.state)]
        rest = [(key, part) for key, part in (("args", call.args), ("elements", call.elements)) if part]
        return self.convert(rest[0][1]) if len(rest) == 1 and not fields else self._mapping([*rest, *fields])

    def _mapping(self, pairs: list[Any]) -> dict[str | int, Any]:
        """A key that is neither a str nor an int becomes text."""
        mapping: dict[str | int, Any] = {}
        for position, (key, value) in enumerate(pairs):
            if not isinstance(key, str | int) or len(as_text(key)) > MAX_KEY_LENGTH:
                self.unknown.add("a dict key that is too long, or neither a str nor an int")
                key = _text(key)[:MAX_KEY_LENGTH] or f"#{position}"
            mapping[key] = self.convert(value)
        return mapping

    def _set(self, elements: Any) -> list[Any]:
        """Sorted, since the order of a set differs between processes."""
        return sorted(map(self.convert, elements), key=_text)

    def _numpy_array(self, call: Call) -> Any:
        match call.name.rpartition(".")[2], call.args, call.state:
            case compat.NUMPY_ARRAY, _, (_, shape, dtype, is_fortran, data):
                order: Any = "F" if is_fortran else "C"
            case compat.NUMPY_ARRAY_FROM_BUFFER, (data, dtype, shape, "C" | "F" as order), _:
                pass
            case "scalar", (dtype, data), _:
                shape, order = (), "C"
            case _:
                return None
        if (dtype := _numpy_dtype(dtype)) is None:
            return None
        data = data.encode("latin1") if isinstance(data, str) else self.convert(data)  # Python 2 wrote bytes as str
        array = np.frombuffer(data, dtype).reshape(shape, order=order)
        return array.tolist() if dtype.kind == "U" else array.copy()


def _text(value: Any) -> str:
    """A scalar or a tuple of scalars as text. Any other value gives "", since its text would hold an address."""
    return as_text(value) if all(map(as_scalar, value if isinstance(value, tuple) else [value])) else ""


def _numpy_dtype(call: Any) -> np.dtype[Any] | None:
    """The dtype that `call` builds, if it is one of numbers or of text."""
    match call:
        case Call(name="numpy.dtype", args=(str(code), *_), state=(_, "<" | ">" | "|" as order, *_)):
            return np.dtype(order + code) if re.fullmatch(r"[biufcU][1-9]\d*", code) else None
    return None
