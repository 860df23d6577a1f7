"""Collect the buffers that have changed, such as BatchNorm statistics. A replay of the update cannot compute them."""

from gradstore.recording.capture import capture
from gradstore.recording.collectors.weight_digests import WeightDigests
from gradstore.recording.run import State
from gradstore.recording.step import Collector, Loop, Step
from gradstore.recording.weight_digests import changed_names
from gradstore.runs.attachments import BUFFERS


class Buffers(Collector):
    def __init__(self, loop: Loop, digests: WeightDigests) -> None:
        self.loop, self._digests = loop, digests

    def record_state(self, step: Step, state: State) -> None:
        if not self.loop.is_partial and (names := changed_names(self._digests.previous_buffers, self._digests.buffers)):
            step.attach(BUFFERS, capture({name: state["buffers"][name] for name in names}, "the buffers"))
