"""Describe Python objects as trees that a store can hold, rebuild them from those trees, and copy them.

Dicts, lists, tuples, scalars and the framework's arrays describe themselves. Any other object becomes a dict with the
key "#type"; docs/format.md lists the kinds. Rebuilding imports nothing and calls no constructor of a stored class.
"""

import argparse
import copy
import dataclasses
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from types import BuiltinMethodType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from gradstore.errors import GradStoreError, InvalidInputError
from gradstore.values import dtypes, frameworks, scalars

TAG = "#type"
MISSING: Any = object()
"""The template where no live object exists, and the result of rebuilding a value that was left out."""

_PLAIN = frozenset({bool, int, float, complex, str, bytes, type(None)})
_NAMESPACES = (SimpleNamespace, argparse.Namespace)
_FACTORIES = {each.__name__: each for each in (dict, list, set, int, float)}
_MAPPINGS = {"Counter": Counter, "OrderedDict": OrderedDict}
_MAX_DEPTH = 30


def tagged(kind: str, **fields: Any) -> dict[str, Any]:
    return {TAG: kind, **fields}


def kind_of(description: Any) -> str | None:
    return description.get(TAG) if type(description) is dict else None


class Objects:
    """Describes, rebuilds and copies the state of one `owner`, such as an optimizer or a scheduler.

    A *helper* is an object that is described by its attributes: a dataclass, a namespace, an object with a
    `load_state_dict`, or an instance of a class from the owner's own package. The objects in `shared` are stored
    elsewhere, and are described only by their name.
    """

    keeps_numpy = True
    """Whether NumPy arrays are the framework's own. If not, they are tagged so that they come back as NumPy."""
    longest_list = sys.maxsize
    """A longer list of numbers is described as an array, and any other collection of scalars is left out."""

    def __init__(self, owner: object = None, shared: Mapping[str, Any] | None = None) -> None:
        self.packages = own_packages(type(owner))
        self.shared = shared or {}
        self.left_out: list[str] = []
        """The type of each value that could not be described."""
        self._names = {id(each): name for name, each in self.shared.items()}
        self._classes: dict[str, type] = {}

    def describe(self, value: Any, parents: tuple[int, ...] = ()) -> Any:
        """The result shares its arrays with `value`. `parents` has the ids of the objects that contain `value`."""
        if type(value) in _PLAIN:
            return value
        if id(value) in self._names:
            return tagged("reference", name=self._names[id(value)])
        if id(value) not in parents and len(parents) < _MAX_DEPTH:
            try:
                return self.describe_object(value, (*parents, id(value)))
            except GradStoreError:
                pass
        self.left_out.append(type(value).__name__)
        return tagged("unknown")

    def describe_object(self, value: Any, parents: tuple[int, ...]) -> Any:
        """Raises InvalidInputError for a value that has no description."""
        if type(value) is defaultdict and value.default_factory in _FACTORIES.values():
            factory = value.default_factory.__name__  # type: ignore[union-attr]
            return tagged("defaultdict", name=factory, items=self.describe_object(dict(value), parents))
        if type(value) in _MAPPINGS.values() and len(parents) > 1:  # the outermost dict always has a template
            return tagged(type(value).__name__, items=self.describe_object(dict(value), parents))
        if isinstance(value, Mapping):
            if all(type(key) in (str, int) and key != TAG and key not in self._names for key in value):
                return {key: self.describe(each, parents) for key, each in value.items()}
            items = [[self._describe_key(key, parents), self.describe(value[key], parents)] for key in value]
            return tagged("pairs", items=items)
        if isinstance(value, list | tuple | deque | set | frozenset):
            return self._describe_collection(value, parents)
        if isinstance(value, Enum):
            return tagged("enum", name=qualified_name(type(value)), member=value.name)
        if isinstance(value, np.ndarray | np.generic) and (value.dtype.kind in "SUMm" or not self.keeps_numpy):
            return _described_numpy(value)
        if isinstance(value, range):
            return tagged("range", items=[value.start, value.stop, value.step])
        if isinstance(value, Path):
            return tagged("path", name=str(value))
        if frameworks.source(value) or scalars.as_scalar(value):
            return value
        if accessors := self.generator_accessors(value):
            return tagged("generator", state=self.describe(accessors[0](), parents))
        if self.is_helper(value):
            attributes = self.attributes_of(value)
            # An object that refers back to its holder, as a trainer does to its optimizer, is not the holder's state.
            if self.is_part(value) or not any(id(each) in parents[:-1] for each in attributes.values()):
                described = self.describe(attributes, parents)
                return tagged("object", name=qualified_name(type(value)), attributes=described)
        raise InvalidInputError(f"a {type(value).__name__} cannot be stored")

    def _describe_key(self, key: Any, parents: tuple[int, ...]) -> Any:
        is_id = type(key) is int and key in self._names  # as in `momentum[id(parameter)]`
        return tagged("id", name=self._names[key]) if is_id else self.describe(key, parents)

    def _describe_collection(self, value: Any, parents: tuple[int, ...]) -> Any:
        if len(value) > self.longest_list and type(next(iter(value))) in _PLAIN:
            if type(value) is not list or set(map(type, value)) not in ({int}, {float}):
                raise InvalidInputError("the collection is too long")
            return tagged("numbers", items=_described_numpy(np.array(value)))
        items = [self.describe(each, parents) for each in value]
        if isinstance(value, set | frozenset):
            return tagged("set" if isinstance(value, set) else "frozenset", items=sorted(items, key=repr))
        if isinstance(value, deque):
            return tagged("deque", items=items, limit=value.maxlen)
        if hasattr(value, "_fields"):
            return tagged("namedtuple", name=qualified_name(type(value)), items=items)
        return items if isinstance(value, list) else tuple(items)

    def rebuild(self, description: Any, template: Any = MISSING) -> Any:
        """The described object. `template` is the live object that it replaces, if there is one.

        The template supplies container types, and the values that were left out. Helpers and random generators in the
        template are changed in place.
        """
        if type(description) in _PLAIN:
            return description
        if kind := kind_of(description):
            return self.rebuild_tagged(kind, description, template)
        if isinstance(description, dict):
            return self._rebuild_mapping(list(description.items()), template)
        if not isinstance(description, list | tuple):
            return self.rebuild_array(description, template)
        templates = chain(template if isinstance(template, list | tuple | deque) else (), repeat(MISSING))
        items = [None if each is MISSING else each for each in map(self.rebuild, description, templates)]
        if hasattr(template, "_fields") and len(template) == len(items):
            return tuple.__new__(type(template), items)
        return type(description)(items)

    def rebuild_array(self, array: Any, template: Any) -> Any:
        return np.asarray(array) if isinstance(template, np.ndarray) else array

    def rebuild_tagged(self, kind: str, fields: Mapping[str, Any], template: Any) -> Any:
        match kind:
            case "reference":
                return self.shared.get(fields["name"], MISSING)
            case "id":
                return id(self.shared[fields["name"]]) if fields["name"] in self.shared else MISSING
            case "pairs":
                return self._rebuild_mapping([(self.rebuild(key), each) for key, each in fields["items"]], template)
            case "defaultdict":
                return defaultdict(_FACTORIES[fields["name"]], self.rebuild(fields["items"], template))
            case "Counter" | "OrderedDict":
                return _MAPPINGS[kind](self.rebuild(fields["items"], template))
            case "set" | "frozenset":
                return (set if kind == "set" else frozenset)(self.rebuild(fields["items"]))
            case "deque":
                return deque(self.rebuild(fields["items"], template), fields["limit"])
            case "namedtuple":
                items = self.rebuild(fields["items"], template)
                return tuple.__new__(self.find_class(fields["name"], tuple, template), items)
            case "enum":
                return self.find_class(fields["name"], Enum, template)[fields["member"]]
            case "numpy":
                return _rebuilt_numpy(fields)
            case "numbers":
                return _rebuilt_numpy(fields["items"]).tolist()
            case "range":
                return range(*fields["items"])
            case "path":
                return Path(fields["name"])
            case "generator" if accessors := self.generator_accessors(template):
                accessors[1](self.rebuild(fields["state"], accessors[0]()))
            case "object":
                helper_class = self.find_class(fields["name"], object, template)
                helper = template if type(template) is helper_class else self.blank(helper_class)
                self.load_attributes(helper, fields["attributes"])
                return helper
        return template

    def _rebuild_mapping(self, items: list[tuple[Any, Any]], template: Any) -> Any:
        templates = template if isinstance(template, Mapping) else {}
        rebuilt = [(key, self.rebuild(each, templates.get(key, MISSING))) for key, each in items if key is not MISSING]
        return _mapping_like(template, {key: each for key, each in rebuilt if each is not MISSING})

    def load_attributes(self, target: object, described: Mapping[str, Any]) -> None:
        for name, value in self.rebuild(described, self.attributes_of(target)).items():
            object.__setattr__(target, name, value)

    def find_class(self, name: str, base: type, template: Any) -> Any:
        """The subclass of `base` with this name, among the classes that the program has already imported.

        The module may differ, because it changes when a script becomes a package.
        """
        own_name = name.partition(":")[2]
        if type(template).__qualname__ == own_name and isinstance(template, base):
            return type(template)
        if name not in self._classes:
            found = [each for each in _subclasses(base) if each.__qualname__ == own_name]
            if not (found := [each for each in found if base is not object or self.is_helper_class(each)]):
                raise InvalidInputError(
                    f"the run holds a {name.replace(':', '.')}, and that class is not imported; import it first"
                )
            self._classes[name] = max(reversed(found), key=lambda each: qualified_name(each) == name)
        return self._classes[name]

    def copy(self, value: Any, copies: dict[int, Any]) -> Any:
        """Copy everything in `value` that a method of the owner is likely to change. Other objects are shared.

        `copies` maps the id of an object to its replacement, as the memo of `copy.deepcopy` does.
        """
        if type(value) in _PLAIN:
            return value
        if id(value) not in copies:
            copies[id(value)] = value  # ends a cycle of containers
            copies.setdefault(id(copies), []).append(value)  # keeps a temporary alive, so that its id is not reused
            copies[id(value)] = self.copy_object(value, copies)
        return copies[id(value)]

    def copy_object(self, value: Any, copies: dict[int, Any]) -> Any:
        if isinstance(value, dict):
            return _mapping_like(value, {self.copy(key, copies): self.copy(value[key], copies) for key in value})
        if type(value) in (list, tuple, set):
            return type(value)([self.copy(each, copies) for each in value])
        if type(value) is deque:
            return deque([self.copy(each, copies) for each in value], value.maxlen)
        if type(value) is partial:
            return partial(*self.copy([value.func, *value.args], copies), **self.copy(value.keywords, copies))
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self.copy(value.__self__, copies))
        if isinstance(value, BuiltinMethodType) and type(value.__self__) in (list, dict, set, deque):
            return getattr(self.copy(value.__self__, copies), value.__name__)
        if isinstance(value, np.ndarray) or self.generator_accessors(value):
            return copy.deepcopy(value)
        if isinstance(value, Iterator):  # advancing the live one would change the user's results
            return _copy_of_iterator(value)
        return self.copy_attributes(value, copies) if self.is_helper(value) else value

    def copy_attributes(self, value: object, copies: dict[int, Any]) -> Any:
        twin = copies[id(value)] = self.blank(type(value))
        for name, each in self.attributes_of(value).items():
            object.__setattr__(twin, name, self.copy(each, copies))
        return twin

    def is_helper(self, value: object) -> bool:
        return self.is_helper_class(type(value))

    def is_part(self, helper: object) -> bool:
        """Whether a helper belongs to its holder's state even though it refers to the holder."""
        return False

    def is_helper_class(self, kind: type) -> bool:
        if kind in _NAMESPACES:
            return True
        is_own = str(kind.__module__).partition(".")[0] in self.packages or dataclasses.is_dataclass(kind)
        return (is_own or hasattr(kind, "load_state_dict")) and not issubclass(kind, type | Enum | tuple)

    def blank(self, kind: type) -> Any:
        """An instance without attributes. No constructor runs."""
        return SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)

    def attributes_of(self, value: object) -> dict[str, Any]:
        state: Any = object.__getstate__(value)
        in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
        return {**(in_dict or {}), **(in_slots or {})}

    def generator_accessors(self, value: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
        """For a random generator, the functions that get and set its state."""
        if isinstance(value, np.random.Generator):
            return lambda: value.bit_generator.state, lambda state: setattr(value.bit_generator, "state", state)
        if isinstance(value, np.random.RandomState):
            return value.get_state, value.set_state
        return (value.getstate, value.setstate) if type(value) is random.Random else None


def qualified_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def own_packages(kind: type) -> set[str]:
    """The packages that define a class and its bases, other than PyTorch and the standard library."""
    return {str(each.__module__).partition(".")[0] for each in kind.__mro__} - sys.stdlib_module_names - {"torch"}


def _described_numpy(value: Any) -> dict[str, Any]:
    """The data is stored as bytes, which every framework can hold."""
    little_endian = value.dtype.newbyteorder("<")
    dtype = little_endian.str if value.dtype.kind in "SUMm" else dtypes.from_numpy(value.dtype).name
    data = np.ascontiguousarray(value, little_endian).reshape(-1).view(np.uint8)
    return tagged("numpy", dtype=dtype, shape=None if isinstance(value, np.generic) else value.shape, data=data)


def _rebuilt_numpy(fields: Mapping[str, Any]) -> Any:
    dtype = np.dtype(name) if (name := fields["dtype"])[0] in "<|" else dtypes.stored_dtype(name).numpy
    array = np.asarray(fields["data"]).copy().view(dtype)
    return array[0] if fields["shape"] is None else array.reshape(fields["shape"])


def _mapping_like(template: Any, items: dict[Any, Any]) -> Any:
    if type(template) is dict or not isinstance(template, Mapping):
        return items
    if not isinstance(template, dict):
        return type(template)(items)  # type: ignore[call-arg]
    mapping = copy.copy(template)  # keeps a default factory, and attributes
    mapping.clear()
    for key, each in items.items():
        mapping[key] = each
    return mapping


def _copy_of_iterator(iterator: Iterator[Any]) -> Any:
    """A generator cannot be copied, so it is replaced by an empty iterator. A file is shared."""
    if hasattr(iterator, "write"):
        return iterator
    try:
        return copy.copy(iterator)
    except (TypeError, NotImplementedError):
        return iter(())


def _subclasses(base: type) -> list[type]:
    found = [base]
    for kind in found:
        found += type.__subclasses__(kind)
    return found
