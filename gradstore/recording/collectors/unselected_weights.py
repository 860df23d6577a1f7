"""Collect edits to the weights that the option `names` leaves out, such as the frozen base of a LoRA adapter."""

from typing import Any

from gradstore.history.version import Version
from gradstore.recording.capture import capture
from gradstore.recording.entry_digests import EntryDigests, digest_entries
from gradstore.recording.loop import UpdateInputs
from gradstore.recording.run import State
from gradstore.recording.step import Collector, Step
from gradstore.runs.attachments import UNSELECTED_EDITS


class UnselectedWeights(Collector):
    """These weights have no stored digests, so each step only compares a checksum with that of the step before."""

    def start(self, number: int, state: State, head: Version | None) -> None:
        self._known = self._digests(state, None)

    def before_update(self, step: Step, inputs: UpdateInputs) -> None:
        before, self._known = self._known, self._digests(inputs.state, self._known.uses_blake3)
        if edits := {name: inputs.state["weights"][name] for name in self._known.changed(before)}:
            step.attach_to_call(UNSELECTED_EDITS, capture(edits, "the weights"))
        step.breaks_replay |= any(name not in inputs.state["weights"] for name in before.by_name)

    def find_edits(self, state: State) -> dict[str, Any]:
        changed = self._digests(state, self._known.uses_blake3).changed(self._known)
        return {name: state["weights"][name] for name in changed}

    def _digests(self, state: State, uses_blake3: bool | None) -> EntryDigests:
        loop = self.loop
        weights = {} if loop.is_partial or loop.is_replica else state["weights"]
        unselected = {name: each for name, each in weights.items() if not loop.is_selected(name)}
        return digest_entries(unselected, loop.rules.measure, uses_blake3)
