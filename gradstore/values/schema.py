"""A value's schema: its structure, keys, dtypes and shapes, without any of its numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from blake3 import blake3

from gradstore.errors import natural, parsing
from gradstore.ipld import dagcbor
from gradstore.values import scalars
from gradstore.values.dtypes import Spec
from gradstore.values.forms import Form
from gradstore.values.names import Path, escaped_name, unique_names

CONTAINERS = ("dict", "list", "tuple")
MAX_NESTING = 100

Token = list[Any]
"""One node of the tree, in preorder: [key, container, length], [key, "scalar"] or [key, *form]."""


@dataclass(frozen=True, slots=True)
class Leaf:
    """A tensor, or with no form a scalar. `index` is its place among the stored arrays, or the scalars."""

    form: Form | None
    index: int


class Schema:
    """The tokens of a value, indexed by name."""

    def __init__(self, tokens: list[Token]) -> None:
        self.tokens = tokens
        self.arrays: list[Spec] = []
        self.tensors: dict[str, tuple[Form, range]] = {}
        """Each tensor's form, and the places of its stored arrays."""
        self.scalar_count = 0
        with parsing("a schema"):
            self.paths = _paths(tokens)
            places = [place for place, token in enumerate(tokens) if token[1] not in CONTAINERS]
            names = unique_names([self.paths[place] for place in places])
            self.names = dict(zip(places, names, strict=True))
            self.leaves = {name: self._add(name, tokens[place]) for place, name in self.names.items()}

    def _add(self, name: str, token: Token) -> Leaf:
        if token[1] == "scalar":
            self.scalar_count += 1
            return Leaf(None, self.scalar_count - 1)
        form, first = Form.from_fields(token[1:]), len(self.arrays)
        self.arrays += form.arrays
        self.tensors[name] = form, range(first, len(self.arrays))
        return Leaf(form, first)

    def digest(self, array_digests: Sequence[bytes], scalar_values: Sequence[scalars.Scalar]) -> bytes:
        """The digest of the value: of its tokens and leaves, sorted by path so that dict order drops out."""
        rows = {}
        for place, (token, path) in enumerate(zip(self.tokens, self.paths, strict=True)):
            row = token[1:]
            if place in self.names:
                leaf = self.leaves[self.names[place]]
                if leaf.form:
                    row += array_digests[leaf.index : leaf.index + len(leaf.form.arrays)]
                else:
                    row.append(scalars.encode(scalar_values[leaf.index]))
            rows[escaped_name(("", *path)).encode(errors="surrogatepass")] = row
        return blake3(dagcbor.encode([[path, *rows[path]] for path in sorted(rows)])).digest()

    def build(self, leaves: Mapping[str, Any]) -> Any:
        """The tree around `leaves`. Where some are left out, dicts lose their keys and lists hold None."""
        whole = len(leaves) == len(self.leaves)
        built: list[tuple[Any, bool, Any]] = []  # key, whether it is wanted, subtree; first sibling last
        for place in reversed(range(len(self.tokens))):
            kind, key = self.tokens[place][1], self.paths[place][-1] if place else None
            if kind not in CONTAINERS:
                built.append((key, self.names[place] in leaves, leaves.get(self.names[place])))
                continue
            children = [built.pop() for _ in range(self.tokens[place][2])]
            if kind == "dict":
                tree: Any = {child_key: child for child_key, wanted, child in children if wanted}
            else:
                tree = [child if wanted else None for _, wanted, child in children]
            wanted = whole or any(wanted for _, wanted, _ in children)
            built.append((key, wanted, tuple(tree) if kind == "tuple" else tree))
        return built[0][2]


def _paths(tokens: list[Token]) -> list[Path]:
    paths: list[Path] = []
    parents: list[list[Any]] = []  # of each unfinished container: path, kind, length, children seen
    for token in tokens:
        path: Path = ()
        if paths:
            parent = parents[-1]
            key = scalars.decode(token[0]) if parent[1] == "dict" else parent[3]
            if not isinstance(key, str | int) or len(parent[0]) >= MAX_NESTING:
                raise ValueError("a bad key, or too deep a tree")
            path = (*parent[0], key)
            parent[3] += 1
            if parent[3] == parent[2]:
                parents.pop()
        paths.append(path)
        if token[1] in CONTAINERS and natural(token[2]):
            parents.append([path, token[1], token[2], 0])
    if parents or not paths:
        raise ValueError("the tree is cut short")
    return paths
