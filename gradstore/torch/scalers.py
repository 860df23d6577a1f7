"""Watch a GradScaler's `step`, which has no hooks, and on an overflow never calls the optimizer's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

Watcher = Callable[[Any, Callable[[], Any]], Any]
"""Gets the optimizer, and the step to call."""


class _Step:
    """Stands in for one scaler's `step`. Several recorders may share it, and leave in any order."""

    def __init__(self, scaler: Any) -> None:
        self.own, self._original = vars(scaler).get("step"), scaler.step
        self._scaler = scaler
        self.watchers: list[Watcher] = []

    def __call__(self, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        step = partial(self._original, optimizer, *arguments, **options)
        for watcher in self.watchers:
            step = partial(watcher, optimizer, step)
        return step()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the scaler is not watched."""
        return partial, (type(self._scaler).step, self._scaler)


@contextmanager
def watching(scaler: Any, watcher: Watcher) -> Iterator[None]:
    if not isinstance(step := scaler.step, _Step):
        step = scaler.step = _Step(scaler)
    step.watchers.append(watcher)
    try:
        yield
    finally:
        step.watchers.remove(watcher)
        if not step.watchers and scaler.step is step:
            setattr(scaler, "step", step.own) if step.own else delattr(scaler, "step")
