"""Collect each gradient's norm during the backward pass, before clipping or a skipped step can hide a NaN's origin."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch

from gradstore.recording.capture import Captured, capture
from gradstore.recording.step import Step
from gradstore.runs.attachments import BACKWARD, pack_backward
from gradstore.tensorlogic.arrays import dense_array
from gradstore.torch import shards
from gradstore.torch.collectors.grad_scaling import GradScaling
from gradstore.torch.loop import TorchCollector, TorchLoop
from gradstore.torch.objects import is_plain


class BackwardNorms(TorchCollector):
    """The statistics are computed on the gradient's device, and the training thread never waits for them."""

    def __init__(self, loop: TorchLoop, is_wanted: Callable[[str], bool], scaling: GradScaling) -> None:
        self.loop, self._is_wanted, self._scaling = loop, is_wanted, scaling
        self._statistics: dict[str, torch.Tensor] = {}  # norm, minimum and maximum, in the order of the backward pass
        self._of_step: dict[str, torch.Tensor] = {}

    def hook_weight(self, name: str, weight: torch.Tensor, hooks: ExitStack) -> None:
        hooks.enter_context(weight.register_post_accumulate_grad_hook(partial(self._measure, name)))

    def after_update(self, step: Step) -> None:
        # A later update of the same step keeps the norms from the backward passes before the earlier ones.
        earlier = self._of_step if step.call else {}
        statistics = self._of_step = earlier | {n: each for n, each in self._statistics.items() if n not in earlier}
        self._statistics = {}
        if not statistics:
            return
        names, device, scale = list(statistics), next(iter(statistics.values())).device, self._scaling.scale
        table = capture(torch.stack([each.to(device) for each in statistics.values()]), "the backward norms").value

        def finish(step: Step) -> None:
            divisor = (scale and scale.item()) or 1.0
            norms = {name: _norm(*row) / divisor for name, row in zip(names, dense_array(table).tolist(), strict=True)}
            step.attach(BACKWARD, Captured(pack_backward(norms)))

        step.finishers.append(finish)

    def _measure(self, name: str, weight: torch.Tensor) -> None:
        """With gradient accumulation only the last pass is kept, since the sum includes the earlier passes."""
        if not self._is_wanted(name) or not is_plain(gradient := shards.local(weight.grad)):
            return
        values = (gradient.coalesce().values() if gradient.is_sparse else gradient).detach()
        if values.is_complex():
            values = torch.view_as_real(values.resolve_conj())
        if values.numel():
            wide = torch.promote_types(values.dtype, torch.float32)
            row = torch.linalg.vector_norm(values, dtype=wide), values.amin().to(wide), values.amax().to(wide)
            self._statistics.pop(name, None)
            self._statistics[name] = torch.stack(row)


def _norm(norm: float, minimum: float, maximum: float) -> float:
    """Infinite exactly if a value is not finite. If only the sum of squares overflowed, the largest magnitude."""
    if not (math.isfinite(minimum) and math.isfinite(maximum)):
        return math.inf
    return norm if math.isfinite(norm) else max(-minimum, maximum)
