"""Collect the gradients that the update consumes. They are the value of the step's version."""

from gradstore.recording.capture import capture, capture_named
from gradstore.recording.loop import UpdateInputs
from gradstore.recording.step import Collector, Step
from gradstore.runs.attachments import GRADIENTS
from gradstore.runtime.lazy import PendingMapping


class Gradients(Collector):
    def before_update(self, step: Step, inputs: UpdateInputs) -> None:
        gradients = self.loop.gradients_to_record(inputs.gradients)
        # The version's value has each weight's first gradient. A later optimizer of the same weight may see another.
        if repeated := {name: gradients.pop(name) for name in step.gradients if name in gradients}:
            codecs = dict.fromkeys(filter(self.loop.is_fingerprint, repeated), "fingerprint")
            step.attach_to_call(GRADIENTS, capture(repeated, "the gradients"), codec=codecs, chained=True)

        def is_fingerprint(name: str) -> bool:
            return name in step.taped or self.loop.is_fingerprint(name)

        new, nbytes = capture_named(gradients, "the gradients", is_fingerprint, self.loop.rules.measure)
        earlier = step.gradients
        step.gradients = PendingMapping([*earlier, *new], lambda: {**earlier, **new}) if earlier else new
        step.nbytes += nbytes
