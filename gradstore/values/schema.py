"""A value's schema: its structure, keys, dtypes and shapes, without any of its numbers."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from blake3 import blake3

from gradstore.errors import LimitError, natural, parsing, typed
from gradstore.ipld import dagcbor
from gradstore.runtime.lazy import lazy
from gradstore.values import scalars
from gradstore.values.dtypes import Spec
from gradstore.values.forms import Form
from gradstore.values.names import Path, escaped_name, unique_names
from gradstore.values.scalars import Scalar

CONTAINERS = ("dict", "list", "tuple")
MAX_NESTING = 100
MAX_TOKENS = 1 << 21
MAX_KEY_LENGTH = 4000
MAX_NAMES_LENGTH = 1 << 28
MAX_ARRAY_BYTES = 1 << 40

Token = list[Any]
"""One node of the tree, in preorder: [key, container, length], [key, "scalar"] or [key, *form]."""


class Tensor(NamedTuple):
    form: Form
    arrays: range
    """The indices of its stored arrays in `Schema.arrays`."""


class Schema:
    """A value's tree as a list of tokens, with an index of its tensors and scalars by name."""

    def __init__(self, tokens: list[Token]) -> None:
        self.tokens = tokens
        self.arrays: list[Spec] = []
        self.tensors: dict[str, Tensor] = {}
        self.scalars: dict[str, int] = {}
        """Each scalar's index in the value's list of scalars."""
        check_token_count(len(tokens))
        with parsing("a schema"):
            self._paths = _paths(tokens)
            if len(set(self._paths)) != len(tokens):
                raise ValueError("a dict has a key twice")
            indices = [index for index, token in enumerate(tokens) if token[1] not in CONTAINERS]
            self._names = dict(zip(indices, unique_names([self._paths[index] for index in indices]), strict=True))
            self._index_leaves()
            self.array_bytes = [spec.nbytes for spec in self.arrays]

    def _index_leaves(self) -> None:
        known: dict[str, tuple[Form, tuple[Spec, ...]]] = {}  # layers repeat, so most forms do
        for index, name in self._names.items():
            fields = self.tokens[index][1:]
            if fields[0] == "scalar":
                self.scalars[name] = len(self.scalars)
                continue
            if (key := repr(fields)) not in known:
                known[key] = (form := Form.from_fields(fields)), form.arrays
                _check_form(form, name)
            (form, arrays), first = known[key], len(self.arrays)
            self.arrays += arrays
            self.tensors[name] = Tensor(form, range(first, first + len(arrays)))

    @property
    def names(self) -> Collection[str]:
        """The names of all tensors and scalars."""
        return self.tensors | self.scalars

    def digest(self, array_digests: Sequence[bytes], scalar_values: Sequence[Scalar]) -> bytes:
        """The value's digest. It covers tokens and leaves, sorted by path so that the order of dict keys is ignored."""
        rows = []
        for path, index in self._sorted_paths:
            row, name = [path, *self.tokens[index][1:]], self._names.get(index)
            if name in self.tensors:
                row += [array_digests[array] for array in self.tensors[name].arrays]
            elif name in self.scalars:
                row.append(scalars.encode(scalar_values[self.scalars[name]]))
            rows.append(row)
        return blake3(dagcbor.encode(rows)).digest()

    @lazy
    def _sorted_paths(self) -> list[tuple[bytes, int]]:
        """A run's steps share one schema, so this is computed once."""
        names = (escaped_name(("", *path)).encode(errors="surrogatepass") for path in self._paths)
        return sorted((name, index) for index, name in enumerate(names))

    def build(self, leaves: Mapping[str, Any]) -> Any:
        """Rebuild the tree around `leaves`. A leaf that is left out is absent from a dict, and None in a list."""
        whole = len(leaves) == len(self._names)
        built: list[tuple[Any, bool, Any]] = []  # key, whether it is wanted, subtree; first sibling last
        for index in reversed(range(len(self.tokens))):
            kind, key = self.tokens[index][1], self._paths[index][-1] if index else None
            if kind not in CONTAINERS:
                built.append((key, self._names[index] in leaves, leaves.get(self._names[index])))
                continue
            children = [built.pop() for _ in range(self.tokens[index][2])]
            if kind == "dict":
                tree: Any = {child_key: child for child_key, wanted, child in children if wanted}
            else:
                tree = [child if wanted else None for _, wanted, child in children]
            wanted = whole or any(wanted for _, wanted, _ in children)
            built.append((key, wanted, tuple(tree) if kind == "tuple" else tree))
        return built[0][2]


def check_token_count(count: int) -> None:
    if count > MAX_TOKENS:
        raise LimitError(f"a value has more than {MAX_TOKENS} tensors, scalars and containers; store it in parts")


def _check_form(form: Form, name: str) -> None:
    axes, options = len(form.shape), form.options
    match form.layout:
        case "dense":
            fits = not options
        case "coo":
            fits = options[0] <= axes and options[2] <= 1 and max(form.shape, default=0) < 1 << 63
        case _:
            fits = len(options) <= 1 and form.dtype.name.startswith("q")
    if not fits:
        raise ValueError(f"the options of {name!r:.80} do not fit its layout")
    for spec in form.arrays:  # axes of length 0 count as 1, since NumPy refuses too large a shape even then
        if math.prod(filter(None, spec.shape)) * spec.dtype.itemsize > MAX_ARRAY_BYTES:
            raise LimitError(f"{name!r:.80} is {spec!s:.80}, which is over the limit of {MAX_ARRAY_BYTES} bytes")


def _paths(tokens: list[Token]) -> list[Path]:
    paths: list[Path] = []
    parents: list[list[Any]] = []  # for each open container: path, kind, length, children seen, name's length
    names_length = 0
    for token in tokens:
        path: Path = ()
        name_length = 0
        if paths:
            parent = parents[-1]
            key: Any = (
                parent[3] if parent[1] != "dict" else token[0] if type(token[0]) is str else scalars.decode(token[0])
            )
            key_length = len(key) if type(key) is str else typed(key, int).bit_length()
            if key_length > MAX_KEY_LENGTH or len(parent[0]) >= MAX_NESTING:
                raise ValueError("too long a key, or too deep a tree")
            if (names_length := names_length + (name_length := parent[4] + key_length + 1)) > MAX_NAMES_LENGTH:
                raise LimitError(f"a value's names together have more than {MAX_NAMES_LENGTH} characters")
            path = (*parent[0], key)
            parent[3] += 1
            if parent[3] == parent[2]:
                parents.pop()
        paths.append(path)
        if token[1] in CONTAINERS and natural(token[2]):
            parents.append([path, token[1], token[2], 0, name_length])
    if parents or not paths:
        raise ValueError("the tree is cut short")
    return paths
