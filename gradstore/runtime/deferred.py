"""Kernels in modules that are imported whether or not they are used. Numba is loaded by the first call."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def deferred_kernel(function: F, fastmath: set[str] | None = None) -> F:
    """Like `jit.kernel`, for a function that calls no helper."""

    @cache
    def compiled() -> F:
        from gradstore.runtime import jit

        return jit.kernel(function, fastmath)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        return compiled()(*arguments)

    return cast(F, call)


def deferred_summing_kernel(function: F) -> F:
    """Like `jit.summing_kernel`: never for decoding."""
    return deferred_kernel(function, {"reassoc", "contract"})


def deferred_finite_kernel(function: F) -> F:
    """A kernel that meets no NaN and does not tell the zeros apart, so that minima vectorise. Never for decoding."""
    return deferred_kernel(function, {"nnan", "nsz"})
