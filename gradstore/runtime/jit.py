"""How kernels are compiled. Importing this imports numba, so do it only where a kernel is about to run."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.extending import intrinsic

F = TypeVar("F", bound=Callable[..., Any])
Constant = tuple[bool, ...]


def kernel(function: F, fastmath: set[str] | None = None) -> F:
    """Compile on first use, to run without the GIL. Indices are not checked: the caller does that."""
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": fastmath or False}
    try:
        return cast(F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # no folder is writable, so each process compiles for itself
        return cast(F, numba.njit(**options)(function))


def summing_kernel(function: F) -> F:
    """A kernel whose float sums may be reordered so that they vectorise. Never for decoding."""
    return kernel(function, {"reassoc", "contract"})


def helper(function: F) -> F:
    """A function that is compiled into the kernels that call it.

    Numba's cache watches only a kernel's own file: after editing a helper elsewhere, clear `__pycache__`.
    """
    return cast(F, numba.njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True)(function))


def constant(number: int) -> Constant:
    """A small number for a kernel to be compiled for, and to read with `len`: numba specialises on a tuple's length."""
    return (False,) * number


def _shift(instruction: str) -> Callable[[Any, Any], Any]:
    def declare(_typing: Any, word: Any, count: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            amount = context.cast(builder, arguments[1], count, word)
            return getattr(builder, instruction)(arguments[0], amount)

        return word(word, count), generate

    return cast(Callable[[Any, Any], Any], intrinsic(declare))


# Numba widens the operands of << and >> to 64 bits, which leaves 4 values in a vector that could hold 16.
# These keep the word's type. The count must be less than its width; `shr` fills with zeros.
shl = _shift("shl")
shr = _shift("lshr")
