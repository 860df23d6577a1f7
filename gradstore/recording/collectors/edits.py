"""Collect *edits*: weights that were changed or added outside the optimizer since the last update."""

from collections.abc import Mapping
from typing import Any

from gradstore.recording.capture import Captured, capture, device_fingerprints
from gradstore.recording.collectors.weight_digests import WeightDigests
from gradstore.recording.loop import Loop, UpdateInputs
from gradstore.recording.run import State
from gradstore.recording.step import Collector, Step
from gradstore.recording.weight_digests import WeightDigest, changed_names, changed_on_host
from gradstore.runs.attachments import EDITS, numbered


class Edits(Collector):
    def __init__(self, loop: Loop, digests: WeightDigests) -> None:
        self.loop, self._digests = loop, digests

    def before_update(self, step: Step, inputs: UpdateInputs) -> None:
        if self.loop.is_partial or self.loop.is_replica:
            self._attach_fingerprints(step, inputs.state)
        elif edits := self.find(inputs.state | {"weights": self.loop.selected(inputs.state["weights"])}):
            step.attach_to_call(EDITS, capture(edits, "the weights"), chained=True)

    def find(self, state: State) -> dict[str, Any]:
        """The edited weights, or none if the last update was not recorded. Waits for the GPU to hash its weights."""
        known, weights = self._weights_to_compare(state)
        on_device = self.loop.rules.measure(weights, False)
        on_host = changed_on_host(known, {name: weights[name] for name in weights if name not in on_device})
        changed = {*on_host, *changed_names(known, on_device)}
        return {name: each for name, each in weights.items() if name in changed}

    def _attach_fingerprints(self, step: Step, state: State) -> None:
        """No replay will need the edited values, so the writer thread can wait for the GPU instead of training."""
        known, weights = self._weights_to_compare(state)
        weights = self.loop.selected(weights)
        names, on_device = list(weights), self.loop.rules.measure(weights, True)
        edited = changed_on_host(known, {name: weights[name] for name in weights if name not in on_device})
        on_host = capture(edited, "the weights", is_fingerprint=lambda name: True).value
        attachment = numbered(EDITS, step.call)

        def finish(step: Step) -> None:
            edits = on_host | device_fingerprints({name: on_device[name] for name in changed_names(known, on_device)})
            if edits:
                in_order = {name: edits[name] for name in names if name in edits}
                step.attach(attachment, Captured(in_order), codec="fingerprint", chained=True)

        step.finishers.append(finish)

    def _weights_to_compare(self, state: State) -> tuple[Mapping[str, WeightDigest], dict[str, Any]]:
        """The digests after the last update, and the live weights that have or should have one, and may differ."""
        if (known := self._digests.weights) is None:
            return {}, {}
        weights = self._digests.suspects(state["weights"])
        return known, {name: weights[name] for name in weights if name in known or self.loop.is_selected(name)}
