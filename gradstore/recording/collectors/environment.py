"""Collect the hardware and software that the run is recorded in: at each snapshot, and whenever they change."""

from typing import Any

from gradstore.recording.capture import capture
from gradstore.recording.run import State
from gradstore.recording.step import Collector, Step
from gradstore.runs.attachments import ENVIRONMENT


class Environment(Collector):
    _last: dict[str, Any] | None = None

    def record_state(self, step: Step, state: State) -> None:
        environment = self.loop.environment()
        if step.is_snapshot or environment != self._last:
            step.attach(ENVIRONMENT, capture(environment, "the environment"))
        self._last = environment
