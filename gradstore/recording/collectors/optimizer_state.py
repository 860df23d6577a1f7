"""Collect digests of the optimizer's state, and any part of that state that was changed outside the optimizer."""

from itertools import filterfalse
from typing import Any

from gradstore.history.version import Version
from gradstore.recording.capture import Captured, capture
from gradstore.recording.entry_digests import WatchedEntries, entries_of
from gradstore.recording.loop import Loop, UpdateInputs
from gradstore.recording.run import State
from gradstore.recording.step import Collector, Step
from gradstore.runs.attachments import OPTIMIZER, OPTIMIZER_EDITS
from gradstore.runtime.lazy import PendingMapping


class OptimizerState(Collector):
    """An entry for which `Rules.is_setting` holds is small, and is stored at every step instead of being digested."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self._entries = loop, WatchedEntries(loop.new_watch(), loop.rules.measure)
        self._changing: set[str] | None = None  # the entries that can differ after this update, if that is known

    def start(self, number: int, state: State, head: Version | None) -> None:
        if head and not self.loop.is_replica:
            self._entries.update(entries_of(state["optimizer"]))

    def before_update(self, step: Step, inputs: UpdateInputs) -> None:
        self._changing = None
        if self.loop.is_partial:
            return
        if edits := self.find_edits(inputs.state):
            step.attach_to_call(OPTIMIZER_EDITS, capture(edits, "the optimizer's state"))
        else:
            self._changing = self.loop.updated_entries(inputs)

    def record_state(self, step: Step, state: State) -> None:
        loop = self.loop
        if loop.is_replica or (loop.keeps_only_fingerprints and not step.is_snapshot):
            return self.after_unrecorded_update()
        entries = entries_of(state["optimizer"])
        settings = {name: entries[name] for name in filter(loop.rules.is_setting, entries)}
        captured = capture(settings, "the optimizer's settings") if settings else Captured({})
        only = None if self._changing is None else self._changing | settings.keys()
        known = self._entries.update(entries, only=only)

        def pack() -> dict[str, Any]:
            return {"blake3": known.uses_blake3, "digests": known.packed(settings), "settings": captured.value}

        step.attach(OPTIMIZER, Captured(PendingMapping(("blake3", "digests", "settings"), pack), captured.nbytes))
        return None

    def after_unrecorded_update(self) -> None:
        self._entries.known = None

    def find_edits(self, state: State) -> dict[str, Any]:
        """The entries that are "changed" or "removed" since the last update. Empty if there are none."""
        if not (known := self._entries.known):
            return {}
        entries = entries_of(state["optimizer"])
        changed = self._entries.changed(entries)
        removed = list(filterfalse(entries.__contains__, known.by_name))
        return {"changed": {name: entries[name] for name in changed}, "removed": removed} if changed or removed else {}
