"""Kernels in modules that are imported whether or not they are used. Numba is loaded by the first call."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def deferred_kernel(function: F, summing: bool = False) -> F:
    """Like `jit.kernel`, for a function that calls no helper."""

    @cache
    def compiled() -> F:
        from gradstore.runtime import jit

        return jit.summing_kernel(function) if summing else jit.kernel(function)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        return compiled()(*arguments)

    return cast(F, call)


def deferred_summing_kernel(function: F) -> F:
    """Like `jit.summing_kernel`: never for decoding."""
    return deferred_kernel(function, summing=True)
