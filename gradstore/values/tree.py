"""Flatten a user's tree into tokens and leaves, and give a rebuilt tree the container types of a template."""

import copy
import operator
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradstore.errors import InvalidInputError, LimitError
from gradstore.values import frameworks, scalars
from gradstore.values.forms import Source
from gradstore.values.names import Key, Path, plain_name
from gradstore.values.scalars import Scalar
from gradstore.values.schema import MAX_KEY_LENGTH, MAX_NESTING, Token, check_token_count


@dataclass(slots=True)
class Flat:
    """A value's tokens, tensors and scalars, each in preorder."""

    tokens: list[Token] = field(default_factory=list)
    tensors: list[Source] = field(default_factory=list)
    scalars: list[Scalar] = field(default_factory=list)


def flatten(value: Any, what: str = "the value") -> Flat:
    """Flatten `value` without copying any array. Raises an error for anything that cannot be stored."""
    flat = Flat()
    pending: list[tuple[Path, Key | None, Any]] = [((), None, value)]
    while pending:
        path, key, node = pending.pop()
        if len(path) > MAX_NESTING:
            raise LimitError(f"{what} contains itself, or is nested more than {MAX_NESTING} deep")
        try:
            if isinstance(node := _as_container(node), Mapping):
                fields: Token = ["dict", len(node)]
                check_token_count(len(flat.tokens) + len(pending) + 1 + len(node))
                children = [(_key(name), child) for name, child in node.items()]
                pending += [((*path, name), name, child) for name, child in reversed(children)]
            elif isinstance(node, list | tuple):
                fields = ["list" if isinstance(node, list) else "tuple", len(node)]
                check_token_count(len(flat.tokens) + len(pending) + 1 + len(node))
                pending += [((*path, index), None, node[index]) for index in reversed(range(len(node)))]
            else:
                fields = _add_leaf(flat, node)
        except InvalidInputError as error:
            where = f"{plain_name(path)!r} in {what}" if path else what
            raise InvalidInputError(f"cannot store {where}: {error}") from None
        flat.tokens.append([scalars.encode(key), *fields])
    return flat


def _as_container(node: Any) -> Any:
    """An object of a class that is registered with JAX, such as a Flax variable, counts as a dict of its children."""
    if isinstance(node, Mapping | list | tuple | Source) or not (registered := frameworks.pytree_node(node)):
        return node
    return registered[0]


def _add_leaf(flat: Flat, leaf: Any) -> Token:
    if source := frameworks.source(leaf):
        flat.tensors.append(source)
        return source.form.to_fields()
    if scalar := scalars.as_scalar(leaf):
        flat.scalars += scalar
        return ["scalar"]
    hint = "; put its .state_dict()" if hasattr(leaf, "state_dict") else ""
    raise InvalidInputError(
        f"its type, {type(leaf).__name__}, is not an array, dict, list, tuple, number, string, bytes or None{hint}"
    )


def _key(key: object) -> Key:
    if isinstance(key, str) and len(key) <= MAX_KEY_LENGTH:
        return str.__str__(key)
    if isinstance(key, int | np.integer) and operator.index(key).bit_length() <= MAX_KEY_LENGTH:
        return int(key)
    if isinstance(key, str | int):
        unit = "bits" if isinstance(key, int) else "characters"
        raise LimitError(f"a dict key is longer than {MAX_KEY_LENGTH} {unit}")
    raise InvalidInputError(f"its key {key!r} is neither a str nor an int")


def shaped_like(tree: Any, template: Any, path: Path = ()) -> Any:
    """`tree` with each container converted to the type of the matching container in `template`."""
    if not isinstance(template, Mapping | list | tuple):
        if not isinstance(tree, dict) or not (registered := frameworks.pytree_node(template)):
            return tree
        children, build = registered
        if tree.keys() <= children.keys():
            return build([shaped_like(tree.get(key), child, (*path, key)) for key, child in children.items()])
    if isinstance(tree, dict) and isinstance(template, Mapping):
        items = {key: shaped_like(child, template.get(key), (*path, key)) for key, child in tree.items()}
        if not isinstance(template, dict):
            return type(template)(items)  # type: ignore[call-arg]
        mapping: MutableMapping[Any, Any] = copy.copy(template)  # keeps a default factory, and attributes
        mapping.clear()
        for key, child in items.items():
            mapping[key] = child
        return mapping
    if isinstance(tree, list | tuple) and isinstance(template, list | tuple) and len(tree) == len(template):
        items_in_order = [shaped_like(child, template[index], (*path, index)) for index, child in enumerate(tree)]
        return getattr(type(template), "_make", type(template))(items_in_order)
    if tree is None:
        return None
    where = f"at {plain_name(path)!r}" if path else "at its root"
    raise InvalidInputError(f"the template does not fit {where}: it has {_describe(template)} for {_describe(tree)}")


def _describe(node: Any) -> str:
    length = f" of {len(node)}" if isinstance(node, Mapping | list | tuple) else ""
    return f"a {type(node).__name__}{length}"
