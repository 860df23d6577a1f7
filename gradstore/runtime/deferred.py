"""Kernel decorators that import numba only on the first call, for modules that `import gradstore` loads."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def deferred_kernel(function: F, fastmath: set[str] | None = None) -> F:
    """Like `jit.kernel`, for a function that calls no `jit.helper`."""

    @cache
    def compiled() -> F:
        from gradstore.runtime import jit

        return jit.kernel(function, fastmath)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        return compiled()(*arguments)

    return cast(F, call)


def deferred_summing_kernel(function: F) -> F:
    """Like `jit.summing_kernel`. Never use it for decoding."""
    return deferred_kernel(function, {"reassoc", "contract"})


def deferred_finite_kernel(function: F) -> F:
    """A kernel that assumes no NaN and ignores the sign of zero, so that minima vectorize. Not for decoding."""
    return deferred_kernel(function, {"nnan", "nsz"})
