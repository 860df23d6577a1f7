"""Collect a full copy of the state, from which a replay can start."""

from gradstore.recording.capture import capture
from gradstore.recording.run import State
from gradstore.recording.step import Collector, Step
from gradstore.runs.attachments import SNAPSHOT


class Snapshot(Collector):
    def record_state(self, step: Step, state: State) -> None:
        if step.is_snapshot:
            # Rank 0 stores the weights and the optimizer state for all replicas.
            own = state | {"weights": {}, "optimizer": None} if self.loop.is_replica else state
            step.attach(SNAPSHOT, capture(own, "the state"))
