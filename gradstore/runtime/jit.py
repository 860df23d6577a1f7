"""Compile kernels with numba. Numba is slow to import, so import this module only when a kernel is about to run."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.errors import NumbaError
from numba.extending import intrinsic

from gradstore.errors import StorageError

F = TypeVar("F", bound=Callable[..., Any])
Constant = tuple[bool, ...]


def kernel(function: F, fastmath: set[str] | None = None) -> F:
    """Compile on first use, to run without the GIL. Array indices are not checked, so the caller must check them."""
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": fastmath or False}
    try:
        dispatcher = numba.njit(cache=True, **options)(function)
    except RuntimeError:  # no folder is writable, so each process compiles for itself
        return cast(F, numba.njit(**options)(function))
    if not numba.config.DISABLE_JIT:
        dispatcher.compile = _surviving_a_damaged_cache(dispatcher)
    return cast(F, dispatcher)


def _surviving_a_damaged_cache(dispatcher: Any) -> Callable[[Any], Any]:
    """A full disk or a crash can truncate numba's cache files. Then delete the kernel's index and compile again."""
    load_or_compile, folder = dispatcher.compile, Path(dispatcher.stats.cache_path)

    def compile_kernel(signature: Any) -> Any:
        try:
            return load_or_compile(signature)
        except NumbaError:
            raise
        except Exception:  # unpickling damaged bytes can raise any error
            for index in folder.glob(f"*.{dispatcher.__name__}-*.nbi"):
                with suppress(OSError):
                    index.unlink()
        try:
            return load_or_compile(signature)
        except Exception as error:
            raise StorageError(
                f"cannot use the cache of compiled kernels in {folder} ({error!r}); "
                "delete that folder, or set NUMBA_CACHE_DIR to another"
            ) from error

    return compile_kernel


def summing_kernel(function: F) -> F:
    """A kernel whose float sums may be reordered so that they vectorize. Never use it for decoding."""
    return kernel(function, {"reassoc", "contract"})


def helper(function: F) -> F:
    """A function that is compiled into the kernels that call it.

    Numba's cache watches only a kernel's own file: after editing a helper elsewhere, clear `__pycache__`.
    """
    return cast(F, numba.njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True)(function))


def constant(number: int) -> Constant:
    """Pass a small number as a compile-time constant, which the kernel reads with `len`: it is part of the type."""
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
