"""Collect a digest of each weight and buffer after the update. A replay is checked against these digests."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from gradstore.history.version import Version
from gradstore.recording.capture import Captured
from gradstore.recording.loop import Loop
from gradstore.recording.run import State
from gradstore.recording.step import Collector, Step
from gradstore.recording.weight_digests import (
    WeightDigest,
    digest_weights,
    pack_weight_digests,
    read_weight_digests,
    with_unchanged,
)
from gradstore.runs.attachments import STATE_PARTS, WEIGHT_DIGESTS
from gradstore.runtime.lazy import PendingMapping


class WeightDigests(Collector):
    weights: Mapping[str, WeightDigest] | None = None
    """The digests after the last update, or None if it was not recorded. Reading a digest may wait for the GPU."""
    buffers: Mapping[str, WeightDigest] = {}
    previous_buffers: Mapping[str, WeightDigest] = {}

    def __init__(self, loop: Loop) -> None:
        self.loop, self._watch = loop, loop.new_watch()

    def suspects(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """The weights that may have changed since the last update."""
        return self._watch.suspects(weights)

    def start(self, number: int, state: State, head: Version | None) -> None:
        """A tensor that has changed since `head` gets no digest here, so that the next step stores its values."""
        if head:
            stored = read_weight_digests(head)
            self.weights, self.buffers = (self._unchanged(state[part], stored[part]) for part in STATE_PARTS)

    def record_state(self, step: Step, state: State) -> None:
        loop = self.loop
        # A snapshot has every weight, so edits to any of them must be found for its resume point.
        hashed = state["weights"] if step.is_snapshot else loop.selected(state["weights"])
        weights, buffers = self._digest_weights(hashed), digest_weights(state["buffers"], loop.rules.measure)
        self.weights, self.buffers, self.previous_buffers = weights, buffers, self.buffers

        def pack() -> dict[str, bytes]:
            return {"weights": pack_weight_digests(loop.selected(weights)), "buffers": pack_weight_digests(buffers)}

        step.attach(WEIGHT_DIGESTS, Captured(PendingMapping(STATE_PARTS, pack)), chained=True)

    def _digest_weights(self, weights: Mapping[str, Any]) -> Mapping[str, WeightDigest]:
        before, self.weights = self.weights, None
        if not isinstance(before, dict):  # reading it would wait for a GPU
            before, suspects = {}, weights
        else:
            suspects = self._watch.suspects(weights)
        changed = digest_weights(suspects, self.loop.rules.measure, before)
        self._watch.remember(weights, suspects)
        if isinstance(changed, dict):
            return with_unchanged(weights, before, changed)
        return PendingMapping(weights, partial(with_unchanged, list(weights), before, changed))

    def after_unrecorded_update(self) -> None:
        self.weights, self.buffers = None, {}

    def _unchanged(self, tensors: Mapping[str, object], stored: Mapping[str, WeightDigest]) -> dict[str, WeightDigest]:
        live = digest_weights({name: tensors[name] for name in tensors if name in stored}, self.loop.rules.measure)
        return {name: each for name, each in live.items() if each.digest == stored[name].digest}
