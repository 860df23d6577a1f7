"""Recognize and build NumPy, PyTorch and JAX arrays. A framework is imported only if the user asks for it."""

import importlib
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np

from gradstore.errors import InvalidInputError
from gradstore.values import dtypes
from gradstore.values.dtypes import Array
from gradstore.values.forms import MAX_DIMENSIONS, Form, Source, to_numpy

Framework = Literal["numpy", "torch", "jax"]
Builder = Callable[[Form, Sequence[Array]], Any]


def source(leaf: Any) -> Source | None:
    """`leaf` as a tensor to store, or None if it is not an array."""
    found = leaf if isinstance(leaf, Source) else _source(leaf)
    if found and len(found.form.shape) > MAX_DIMENSIONS:
        raise InvalidInputError(f"it has more than {MAX_DIMENSIONS} dimensions")
    return found


def builder(framework: str) -> Builder:
    """The function that makes a tensor of `framework` from the words of its stored arrays."""
    if framework == "numpy":
        return to_numpy
    if framework not in ("torch", "jax"):
        raise InvalidInputError(f"unknown framework {framework!r}; use 'numpy', 'torch' or 'jax'")
    try:
        importlib.import_module(framework)
    except ImportError as error:
        raise InvalidInputError(f"this needs the package {framework}, which is not installed") from error
    if framework == "jax":
        return _to_jax
    from gradstore.values import pytorch

    return pytorch.to_torch


def pytree_node(node: Any) -> tuple[dict[str, Any], Callable[[Iterable[Any]], Any]] | None:
    """For a class that is registered with JAX, the children by name, and a function that builds one from children."""
    if not (jax := sys.modules.get("jax")) or node is None or jax.tree_util.all_leaves([node]):
        return None
    is_root = iter([True])
    children, structure = jax.tree.flatten_with_path(node, is_leaf=lambda _: not next(is_root, False))
    return {jax.tree_util.keystr(path, simple=True): child for path, child in children}, structure.unflatten


def _is_instance(leaf: object, module: str, name: str) -> bool:
    return isinstance(leaf, getattr(sys.modules.get(module), name, ()))


def _source(leaf: Any) -> Source | None:
    if _is_instance(leaf, "numpy.ma", "MaskedArray"):
        raise InvalidInputError("a masked array would lose its mask; put its .data and .mask")
    if isinstance(leaf, np.ndarray | np.generic):
        if isinstance(leaf, str | bytes):
            return None
    elif _is_instance(leaf, "torch", "Tensor"):
        from gradstore.values import pytorch

        return pytorch.source(leaf)
    elif not _is_instance(leaf, "jax", "Array"):
        return None
    elif _is_instance(leaf, "jax.core", "Tracer"):
        raise InvalidInputError("it is a JAX tracer, which holds no data; call put outside jit and grad")
    elif not isinstance(leaf.dtype, np.dtype):
        raise InvalidInputError(f"its dtype, {leaf.dtype}, is not numeric; put jax.random.key_data(key)")
    return Source(Form("dense", dtypes.from_numpy(leaf.dtype), tuple(leaf.shape)), lambda: [np.asarray(leaf)])


def _to_jax(form: Form, arrays: Sequence[Array]) -> Any:
    jax = sys.modules["jax"]
    array = to_numpy(form, arrays)
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        raise InvalidInputError(f"JAX would narrow {array.dtype}; set jax_enable_x64, or get it as NumPy")
    try:
        return jax.numpy.asarray(array)
    except TypeError as error:
        raise InvalidInputError(f"JAX has no dtype {array.dtype}; get it as NumPy") from error
