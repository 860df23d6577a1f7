"""Tell which weights and buffers of a live state have changed since the last update."""

from collections.abc import Container, Mapping
from typing import Any

from gradstore.recording.capture import Spread
from gradstore.recording.marks import Mark, changed_since, pack_marks, take_marks
from gradstore.recording.run import State


class Changes:
    """Holds the marks of the last update. Of the weights it watches the `chosen`, or all if that is None."""

    def __init__(self, chosen: Container[str] | None) -> None:
        self._chosen = chosen
        self._marks: dict[str, dict[str, Mark]] = {}

    def is_chosen(self, name: str) -> bool:
        return self._chosen is None or name in self._chosen

    def only_chosen(self, named: Mapping[str, Any]) -> dict[str, Any]:
        return {name: each for name, each in named.items() if self._chosen is None or name in self._chosen}

    def resume(self, state: State, recorded: Mapping[str, Mapping[str, Mark]]) -> None:
        """What has changed since the `recorded` update is left out, so that the next step keeps it."""
        for part, stored in recorded.items():
            marks = take_marks({name: each for name, each in state[part].items() if name in stored})
            self._marks[part] = {name: mark for name, mark in marks.items() if mark.digest == stored[name].digest}

    def forget(self) -> None:
        """After an update that is not recorded."""
        self._marks = {}

    def note(self, state: State, is_snapshot: bool, spread: Spread) -> tuple[dict[str, bytes], dict[str, Any]]:
        """After an update: the marks to store, and the buffers that have changed."""
        before, buffers = self._marks.get("buffers", {}), state["buffers"]
        weights = state["weights"] if is_snapshot else self.only_chosen(state["weights"])
        marks = self._marks = {"weights": take_marks(weights, spread), "buffers": take_marks(buffers)}
        packed = {"weights": pack_marks(self.only_chosen(marks["weights"])), "buffers": pack_marks(marks["buffers"])}
        return packed, {name: buffers[name] for name, mark in marks["buffers"].items() if before.get(name) != mark}

    def edits(self, state: State, spread: Spread) -> dict[str, Any]:
        """The weights that are not as the last update left them; none if that was not recorded."""
        if (known := self._marks.get("weights")) is None:
            return {}
        weights = {name: each for name, each in state["weights"].items() if name in known or self.is_chosen(name)}
        return changed_since(known, weights, spread)
