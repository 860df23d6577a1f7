"""Collect the buffers that have changed, such as BatchNorm statistics. A replay of the update cannot compute them."""

from gradstore.recording.capture import Captured, capture
from gradstore.recording.collectors.weight_digests import WeightDigests
from gradstore.recording.loop import Loop
from gradstore.recording.run import State
from gradstore.recording.step import Collector, Step
from gradstore.recording.weight_digests import changed_names
from gradstore.runs.attachments import BUFFERS


class Buffers(Collector):
    def __init__(self, loop: Loop, digests: WeightDigests) -> None:
        self.loop, self._digests = loop, digests

    def record_state(self, step: Step, state: State) -> None:
        if self.loop.is_partial:
            return
        earlier = step.attachments[BUFFERS].value if BUFFERS in step.attachments else {}  # from this step's last update
        if names := changed_names(self._digests.previous_buffers, self._digests.buffers):
            changed, nbytes = capture({name: state["buffers"][name] for name in names}, "the buffers")
            step.attach(BUFFERS, Captured(earlier | changed, nbytes))
