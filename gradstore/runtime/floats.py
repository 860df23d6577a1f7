"""Keep denormals, in a thread that `torch.set_flush_denormal` or a fast-math library has set to flush them."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from gradstore.errors import InvalidInputError

_TINY = [5e-324]  # in a list, or the compiler would fold the test below
_ENVIRONMENT_BYTES = 1024  # more than any platform's fenv_t
_DENORMAL_CONTROL = 0x03000000  # Windows's _MCW_DN


def _flushes() -> bool:
    return not _TINY[0] * 2.0**100


def ieee_floats() -> AbstractContextManager[None]:
    """Inside a `with` block, this thread's float operations are IEEE's. Most threads' are anyway, and pay nothing."""
    return _without_flushing() if _flushes() else nullcontext()


@contextmanager
def _without_flushing() -> Iterator[None]:
    with _default_environment():
        if _flushes():
            raise InvalidInputError("this thread flushes denormals, and that cannot be undone here; turn it off")
        yield


@contextmanager
def _default_environment() -> Iterator[None]:
    if sys.platform == "win32":
        control = ctypes.cdll.ucrtbase._controlfp
        before = control(0, 0)
        control(0, _DENORMAL_CONTROL)
        try:
            yield
        finally:
            control(before, _DENORMAL_CONTROL)
    else:
        library, saved = ctypes.CDLL(None), ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
        library.fegetenv(saved)
        try:
            library.fesetenv(getattr(library, "_FE_DFL_ENV", ctypes.c_void_p(-1)))  # a symbol on macOS, -1 on Linux
            yield
        finally:
            library.fesetenv(saved)
