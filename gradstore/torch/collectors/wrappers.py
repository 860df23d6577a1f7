"""Collect the counters of a wrapper that passes `step()` on to the recorded optimizer, as a Noam schedule does."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from gradstore.recording.capture import Captured
from gradstore.recording.run import State
from gradstore.recording.step import Step
from gradstore.runs.attachments import WRAPPERS
from gradstore.torch.intercepting import intercepting
from gradstore.torch.loop import TorchCollector


class WrapperCounters(TorchCollector):
    def __init__(self, wrappers: list[Any]) -> None:
        self._wrappers = wrappers
        self._step: Step | None = None

    def hook_model(self, hooks: ExitStack) -> None:
        for wrapper in self._wrappers:
            with suppress(AttributeError):  # it calls its method something else
                hooks.enter_context(intercepting(wrapper, "step", self._wrapper_step))

    def record_state(self, step: Step, state: State) -> None:
        self._step = step
        self._attach()

    def _wrapper_step(self, step: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """The wrapper may count after the optimizer has stepped."""
        self._step = None
        result = step(*arguments, **options)
        self._attach()
        return result

    def _attach(self) -> None:
        if self._step and self._wrappers:
            self._step.attach(WRAPPERS, Captured([[type(each).__name__, counters_of(each)] for each in self._wrappers]))


def counters_of(wrapper: Any) -> dict[str, Any]:
    return {name: each for name, each in getattr(wrapper, "__dict__", {}).items() if type(each) in (bool, int, float)}


def load_counters(wrappers: list[Any], stored: list[Any]) -> None:
    for wrapper, (kind, counters) in zip(wrappers, stored, strict=False):
        if type(wrapper).__name__ == kind:
            vars(wrapper).update({name: each for name, each in counters.items() if name in vars(wrapper)})
