"""Collect the gradients that the update consumes. They are the value of the step's version."""

from gradstore.recording.capture import capture_named
from gradstore.recording.step import Collector, Step, UpdateInputs


class Gradients(Collector):
    def before_update(self, step: Step, inputs: UpdateInputs) -> None:
        gradients = self.loop.gradients_to_record(inputs.gradients)
        captured = capture_named(gradients, "the gradients", self.loop.is_fingerprint, self.loop.rules.measure)
        step.gradients = captured.value
        step.nbytes += captured.nbytes
