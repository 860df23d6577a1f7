"""Collect edits to the weights that the option `names` leaves out, such as the frozen base of a LoRA adapter."""

from typing import Any

from gradstore.history.version import Version
from gradstore.recording.capture import capture
from gradstore.recording.entry_digests import EntryDigests, WatchedEntries
from gradstore.recording.loop import UpdateInputs
from gradstore.recording.run import State
from gradstore.recording.step import Collector, Step
from gradstore.runs.attachments import UNSELECTED_EDITS


class UnselectedWeights(Collector):
    """These weights have no stored digests, so each step only compares a checksum with that of the step before."""

    def start(self, number: int, state: State, head: Version | None) -> None:
        self._weights = WatchedEntries(self.loop.new_watch(), self.loop.rules.measure)
        self._weights.update(self._unselected(state))

    def before_update(self, step: Step, inputs: UpdateInputs) -> None:
        weights, before = inputs.state["weights"], self._weights.known or EntryDigests(False, {})
        changed = self._weights.update(self._unselected(inputs.state), before.uses_blake3).changed(before)
        if changed:
            step.attach_to_call(UNSELECTED_EDITS, capture({name: weights[name] for name in changed}, "the weights"))
        step.breaks_replay |= any(name not in weights for name in before.by_name)

    def find_edits(self, state: State) -> dict[str, Any]:
        return {name: state["weights"][name] for name in self._weights.changed(self._unselected(state))}

    def _unselected(self, state: State) -> dict[str, Any]:
        loop = self.loop
        if loop.is_partial or loop.is_replica or loop.options.names is None:
            return {}
        return {name: each for name, each in state["weights"].items() if not loop.is_selected(name)}
