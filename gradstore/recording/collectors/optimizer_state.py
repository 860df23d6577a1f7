"""Collect digests of the optimizer's state, and any part of that state that was changed outside the optimizer."""

from typing import Any

from gradstore.history.version import Version
from gradstore.recording.capture import Captured, capture
from gradstore.recording.entry_digests import EntryDigests, digest_entries, entries_of
from gradstore.recording.loop import UpdateInputs
from gradstore.recording.run import State
from gradstore.recording.step import Collector, Step
from gradstore.runs.attachments import OPTIMIZER, OPTIMIZER_EDITS
from gradstore.runtime.lazy import PendingMapping


class OptimizerState(Collector):
    """An entry for which `Rules.is_setting` holds is small, and is stored at every step instead of being digested."""

    _known: EntryDigests | None = None

    def start(self, number: int, state: State, head: Version | None) -> None:
        if head and not self.loop.is_replica:
            self._known = digest_entries(entries_of(state["optimizer"]), self.loop.rules.measure)

    def before_update(self, step: Step, inputs: UpdateInputs) -> None:
        if not self.loop.is_partial and (edits := self.find_edits(inputs.state)):
            step.attach_to_call(OPTIMIZER_EDITS, capture(edits, "the optimizer's state"))

    def record_state(self, step: Step, state: State) -> None:
        loop, self._known = self.loop, None
        if loop.is_replica or (loop.keeps_only_fingerprints and not step.is_snapshot):
            return
        entries = entries_of(state["optimizer"])
        settings = {name: each for name, each in entries.items() if loop.rules.is_setting(name)}
        captured = capture(settings, "the optimizer's settings") if settings else Captured({})
        self._known = known = digest_entries(entries, loop.rules.measure)

        def pack() -> dict[str, Any]:
            digests = EntryDigests(known.uses_blake3, {n: d for n, d in known.by_name.items() if n not in settings})
            return {"blake3": known.uses_blake3, "digests": digests.packed(), "settings": captured.value}

        step.attach(OPTIMIZER, Captured(PendingMapping(("blake3", "digests", "settings"), pack), captured.nbytes))

    def after_unrecorded_update(self) -> None:
        self._known = None

    def find_edits(self, state: State) -> dict[str, Any]:
        """The entries that are "changed" or "removed" since the last update. Empty if there are none."""
        if not (known := self._known):
            return {}
        entries = entries_of(state["optimizer"])
        changed = digest_entries(entries, self.loop.rules.measure, known.uses_blake3).changed(known)
        removed = [name for name in known.by_name if name not in entries]
        return {"changed": {name: entries[name] for name in changed}, "removed": removed} if changed or removed else {}
