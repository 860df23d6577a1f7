"""Tell which weights and buffers of a live state have changed since the last update."""

from collections.abc import Callable, Container, Mapping
from typing import Any

from gradstore.recording.capture import capture, device_fingerprints
from gradstore.recording.measures import Measure, Measured
from gradstore.recording.run import State
from gradstore.recording.weight_digests import WeightDigest, changed_on_host, digest_weights, pack_weight_digests
from gradstore.runtime.lazy import PendingMapping


class Changes:
    """Holds the marks of the last update. Of the weights it watches the `chosen`, or all if that is None."""

    def __init__(self, chosen: Container[str] | None, measure: Measure) -> None:
        self._chosen, self._measure = chosen, measure
        self._marks: dict[str, Mapping[str, WeightDigest]] = {}

    def is_chosen(self, name: str) -> bool:
        return self._chosen is None or name in self._chosen

    def only_chosen(self, named: Mapping[str, Any]) -> dict[str, Any]:
        return {name: each for name, each in named.items() if self._chosen is None or name in self._chosen}

    def resume(self, state: State, recorded: Mapping[str, Mapping[str, WeightDigest]]) -> None:
        """What has changed since the `recorded` update is left out, so that the next step keeps it."""
        for part, stored in recorded.items():
            marks = digest_weights({name: each for name, each in state[part].items() if name in stored}, self._measure)
            self._marks[part] = {name: mark for name, mark in marks.items() if mark.digest == stored[name].digest}

    def forget(self) -> None:
        """After an update that is not recorded."""
        self._marks = {}

    def note(self, state: State, is_snapshot: bool) -> tuple[Mapping[str, bytes], Callable[[], list[str]]]:
        """After an update: the marks to store, and a function that names the buffers that have changed.

        Both wait for a device only when they are read.
        """
        before = self._marks.get("buffers", {})
        marked = state["weights"] if is_snapshot else self.only_chosen(state["weights"])
        weights, buffers = (
            digest_weights(marked, self._measure),
            digest_weights(state["buffers"], self._measure),
        )
        self._marks = {"weights": weights, "buffers": buffers}
        packed = PendingMapping(
            self._marks,
            lambda: {
                "weights": pack_weight_digests(self.only_chosen(weights)),
                "buffers": pack_weight_digests(buffers),
            },
        )
        return packed, lambda: _changed(before, buffers)

    def edits(self, state: State) -> dict[str, Any]:
        """The weights that are not as the last update left them; none if that was not recorded. Waits for a device."""
        known, weights = self._watched(state)
        on_device = self._measure(weights, False)
        changed = {*changed_on_host(known, _without(weights, on_device)), *_changed(known, on_device)}
        return {name: each for name, each in weights.items() if name in changed}

    def fingerprint_edits(self, state: State) -> Callable[[], dict[str, Any]]:
        """A function that gives fingerprints of the chosen `edits`. Only that function waits for a device."""
        known, weights = self._watched(state)
        weights = self.only_chosen(weights)
        names, on_device = list(weights), self._measure(weights, True)
        on_host = capture(changed_on_host(known, _without(weights, on_device)), "the weights", "fingerprint").value

        def found() -> dict[str, Any]:
            changed = on_host | device_fingerprints({name: on_device[name] for name in _changed(known, on_device)})
            return {name: changed[name] for name in names if name in changed}

        return found

    def _watched(self, state: State) -> tuple[Mapping[str, WeightDigest], dict[str, Any]]:
        """The marks of the last update, and the weights to compare with them."""
        if (known := self._marks.get("weights")) is None:
            return {}, {}
        return known, {name: each for name, each in state["weights"].items() if name in known or self.is_chosen(name)}


def _changed(before: Mapping[str, WeightDigest], now: Mapping[str, WeightDigest | Measured]) -> list[str]:
    return [name for name, each in now.items() if name not in before or before[name].digest != each.digest]


def _without(leaves: Mapping[str, Any], names: Container[str]) -> dict[str, Any]:
    return {name: each for name, each in leaves.items() if name not in names}
