"""Compute with denormals even if `torch.set_flush_denormal` or a fast-math library has turned flushing on."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from gradstore.errors import InvalidInputError

_TINY = [5e-324]  # in a list, or the compiler would fold the test below
_FENV_BYTES = 1024  # more than any platform's fenv_t
_DENORMAL_CONTROL = 0x03000000  # Windows's _MCW_DN


def flushes_denormals() -> bool:
    return not _TINY[0] * 2.0**100


def ieee_floats() -> AbstractContextManager[None]:
    """A `with` block in which this thread does not flush denormals. It costs nothing if flushing is already off."""
    return _without_flushing() if flushes_denormals() else nullcontext()


@contextmanager
def _without_flushing() -> Iterator[None]:
    with _default_float_mode():
        if flushes_denormals():
            raise InvalidInputError("this thread flushes denormals, which gradstore cannot undo here; turn it off")
        yield


@contextmanager
def _default_float_mode() -> Iterator[None]:
    if sys.platform == "win32":
        control = ctypes.cdll.ucrtbase._controlfp
        before = control(0, 0)
        control(0, _DENORMAL_CONTROL)
        try:
            yield
        finally:
            control(before, _DENORMAL_CONTROL)
    else:
        library, saved = ctypes.CDLL(None), ctypes.create_string_buffer(_FENV_BYTES)
        library.fegetenv(saved)
        try:
            library.fesetenv(getattr(library, "_FE_DFL_ENV", ctypes.c_void_p(-1)))  # a symbol on macOS, -1 on Linux
            yield
        finally:
            library.fesetenv(saved)
