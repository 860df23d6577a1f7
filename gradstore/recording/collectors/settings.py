"""Collect the update's settings, such as the learning rate, and the results of the optimizer's closure."""

from gradstore.recording.capture import Captured, capture
from gradstore.recording.loop import UpdateInputs
from gradstore.recording.step import Collector, Step
from gradstore.runs.attachments import SETTINGS


class Settings(Collector):
    def before_update(self, step: Step, inputs: UpdateInputs) -> None:
        self._given = capture(inputs.settings, "the settings").value

    def after_update(self, step: Step) -> None:
        has_all_gradients = self.loop.options.names is None and not self.loop.is_replica
        settings = {"given": self._given, "whole": has_all_gradients, "closure": step.closure_calls}
        nbytes = step.nbytes * len(step.closure_calls)  # an estimate: each call has about one set of gradients
        step.attach_to_call(SETTINGS, Captured(settings, nbytes), codec=self._closure_codecs(step), chained=True)

    def _closure_codecs(self, step: Step) -> dict[str, str]:
        """Only a replay needs the gradients of later closure calls, so they are fingerprints where none is possible."""
        if self.loop.is_partial:
            return {"closure/*/gradients/*": "fingerprint"}
        return {
            f"closure/{number}/gradients/{name}": "fingerprint"
            for number, call in enumerate(step.closure_calls)
            for name in filter(self.loop.is_fingerprint, call.get("gradients", ()))
        }
