"""Save work when SIGTERM arrives, and then let the signal do what it would have done without gradstore."""

import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

from gradstore.runtime.forks import no_fork
from gradstore.runtime.threads import start_thread

SAVING_SECONDS = 20.0  # Slurm, Kubernetes and torchrun send SIGKILL 30 seconds after SIGTERM
RESEND_SECONDS = 0.01


class _Listener(NamedTuple):
    save: Callable[[bool], None]
    is_locked: Callable[[], bool]


_listeners: list[_Listener] = []


@contextmanager
def listening(save: Callable[[bool], None], is_locked: Callable[[], bool]) -> Iterator[None]:
    """Within the block, SIGTERM runs `save` on a new thread, and tells it whether the process is about to end.

    The signal is put off while the main thread holds a lock that `save` needs: a store's, or one that `is_locked` sees.
    """
    _listeners.append(listener := _Listener(save, is_locked))
    install()
    try:
        yield
    finally:
        _listeners[:] = [each for each in _listeners if each is not listener]
        if not _listeners:
            _uninstall()


def install() -> None:
    """Put a handler in front of the present one. Call this often, since the program may set its own at any time."""
    previous = signal.getsignal(signal.SIGTERM)
    if not _is_main_thread() or isinstance(previous, _Handler):
        return
    if callable(previous) or (previous is signal.SIG_DFL and not _has_native_handler()):
        signal.signal(signal.SIGTERM, _Handler(previous))


def _uninstall() -> None:
    if _is_main_thread() and isinstance(handler := signal.getsignal(signal.SIGTERM), _Handler):
        signal.signal(signal.SIGTERM, handler.previous)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _has_native_handler() -> bool:
    """The module `signal` knows nothing of a handler that C code has set, as JAX does, and could not call it."""
    return bool(ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))(signal.SIGTERM))


class _Handler:
    def __init__(self, previous: Any) -> None:
        self.previous = previous
        self._deadline = 0.0

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # A newer handler may call this one, but could not have called SIG_DFL. The kernel never applies that to PID 1.
        is_installed = signal.getsignal(number) is self
        is_fatal = is_installed and self.previous is signal.SIG_DFL and os.getpid() != 1
        deadline = self._deadline = self._deadline or time.monotonic() + SAVING_SECONDS
        is_locked = no_fork().is_held_by_this_thread() or any(each.is_locked() for each in _listeners)
        if is_locked and is_installed and time.monotonic() < deadline and start_thread(_resend, "gradstore", False):
            return
        self._deadline = 0.0
        with _postponing_other_signals() as postponed:
            try:
                savers = [] if is_locked else [partial(each.save, is_fatal) for each in _listeners]
                for thread in filter(None, [start_thread(save, "gradstore-sigterm") for save in savers]):
                    thread.join(max(deadline - time.monotonic(), 0))
            finally:
                if is_fatal:
                    signal.signal(number, signal.SIG_DFL)
                    signal.raise_signal(number)
        if callable(self.previous):
            self.previous(number, frame)
        for other in postponed:
            if callable(handler := signal.getsignal(other)):
                handler(other, frame)


@contextmanager
def _postponing_other_signals() -> Iterator[list[int]]:
    """Within the block, list the signals that arrive instead of running their handlers, except SIGINT and SIGTERM.

    A scheduler also ends a DataLoader's workers, and PyTorch's handler of SIGCHLD would then stop the saving.
    """
    postponed: list[int] = []
    with ExitStack() as handlers:
        for number in sorted(signal.valid_signals() - {signal.SIGINT, signal.SIGTERM}):
            if callable(handler := signal.getsignal(number)):
                handlers.callback(signal.signal, number, handler)
                signal.signal(number, lambda other, _: postponed.append(other))
        yield postponed


def _resend() -> None:
    time.sleep(RESEND_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)


def _forget_parent() -> None:
    _listeners.clear()
    _uninstall()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
