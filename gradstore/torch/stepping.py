"""See optimizers step: hooks on one optimizer, listeners for all of them, and which updates make up one step."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradstore.torch import compat
from gradstore.torch.intercepting import intercepting

_listeners: list[Callable[[Any], None]] = []
_global_hook = ExitStack()
_thread = threading.local()


@contextmanager
def hooked(optimizer: Any, before: Callable[..., Any], after: Callable[..., None]) -> Iterator[None]:
    """Call PyTorch's step hooks `before` and `after`, also for an optimizer that does not support them."""

    def step(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        given = (optimizer, *arguments), options
        (_, *positional), options = before(optimizer, *given) or given
        result = original(*positional, **options)
        after(optimizer, *given)
        return result

    has_hooks = compat.has_step_hooks(optimizer)
    with compat.innermost_step_hooks(optimizer, before, after) if has_hooks else intercepting(optimizer, "step", step):
        yield


@contextmanager
def listening(listener: Callable[[Any], None]) -> Iterator[None]:
    """Call `listener(optimizer)` before any optimizer's step, other than that of a replay.

    All listeners share one global hook, because PyTorch does not let a global hook register another.
    """
    if not _listeners:
        _global_hook.enter_context(register_optimizer_step_pre_hook(compat.never_compiled(_tell_listeners)))
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
        if not _listeners:
            _global_hook.close()


def _tell_listeners(optimizer: Any, *_: object) -> None:
    if not getattr(_thread, "is_replaying", False):
        for listener in list(_listeners):
            listener(optimizer)


@contextmanager
def replaying() -> Iterator[None]:
    _thread.is_replaying = True
    try:
        yield
    finally:
        _thread.is_replaying = False


class StepOrder:
    """Divides the updates of several optimizers into steps. A step ends when their order starts over."""

    def __init__(self) -> None:
        self._order: list[int] = []
        self._last: int | None = None
        self._has_repeated = False

    def continues_step(self, number: int) -> bool:
        """Note an update by the optimizer at this position in the user's list."""
        last, self._last = self._last, number
        if number not in self._order:
            # The first step shows the order. For an optimizer that starts later, only the user's list can tell.
            later = [at for at, each in enumerate(self._order) if each > number and self._has_repeated]
            self._order.insert(later[0] if later else len(self._order), number)
        elif last is not None:
            self._has_repeated = True
        return last is not None and self._order.index(number) > self._order.index(last)

    def sorted(self, numbers: Sequence[int]) -> list[int]:
        """In the order in which a step calls these optimizers."""
        return [each for each in self._order if each in numbers] + [each for each in numbers if each not in self._order]

    def end_step(self) -> None:
        self._last = None
