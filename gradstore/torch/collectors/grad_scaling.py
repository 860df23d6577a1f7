"""Collect a GradScaler's loss scale, and whether a fused optimizer skipped the update because of an overflow."""

from typing import Any

import numpy as np
import torch

from gradstore.recording.capture import PendingNumber
from gradstore.recording.loop import UpdateInputs
from gradstore.recording.step import Step
from gradstore.runs.attachments import LOSS_SCALE, SKIPPED
from gradstore.torch.loop import TorchCollector, TorchLoop


class GradScaling(TorchCollector):
    scale: PendingNumber | None = None
    """The loss scale of the last recorded update."""

    def __init__(self, loop: TorchLoop, scaler: Any) -> None:
        self.loop, self._scaler = loop, scaler

    def before_update(self, step: Step, inputs: UpdateInputs) -> None:
        found_inf = inputs.settings.get("found_inf")
        self._found_inf = None if found_inf is None else PendingNumber(found_inf)
        self._weights_with_state = set(inputs.state["optimizer"])

    def after_update(self, step: Step) -> None:
        self.scale = self._read_scale()
        if self.scale:
            step.meta[LOSS_SCALE] = self.scale
        if found_inf := self._found_inf:
            step.finishers.append(lambda step: flag_as_skipped(step) if found_inf.item() else None)
            # If the step that creates its state overflows, fused SGD continues from uninitialised memory.
            if self.loop.optimizer_state().keys() - self._weights_with_state and found_inf.item():
                step.breaks_replay = True

    def _read_scale(self) -> PendingNumber | None:
        if self._scaler is None or not self._scaler.is_enabled():
            return None
        if gpu := next((each for each in self.loop.rules.devices if each.type == "cuda"), None):
            # Scale a 1, because `get_scale()` would wait for the GPU.
            return PendingNumber(self._scaler.scale(torch.ones((), dtype=torch.float32, device=gpu)))
        return PendingNumber(np.float64(self._scaler.get_scale()).reshape(1))


def flag_as_skipped(step: Step) -> None:
    step.meta[SKIPPED] = True
