"""Measure each gradient as the backward pass finishes it: before clipping, unscaling or a skipped step hides it."""

import math
from collections.abc import Callable

import torch

from gradstore.recording.capture import capture
from gradstore.tensorlogic.arrays import dense_array


class BackwardNorms:
    """Holds the measures on their device until `take`. The training thread never waits for them."""

    def __init__(self) -> None:
        self._measures: dict[str, torch.Tensor] = {}

    def note(self, name: str, gradient: torch.Tensor | None) -> None:
        """With accumulation the last pass counts, since its sum holds whatever the earlier ones went through."""
        if gradient is None:
            return
        values = (gradient.coalesce().values() if gradient.is_sparse else gradient).detach()
        if values.is_complex():
            values = torch.view_as_real(values.resolve_conj())
        if values.numel():
            wide = torch.promote_types(values.dtype, torch.float32)
            measures = torch.linalg.vector_norm(values, dtype=wide), values.amin().to(wide), values.amax().to(wide)
            self._measures.pop(name, None)
            self._measures[name] = torch.stack(measures)

    def take(self) -> Callable[[float], dict[str, float]] | None:
        """A function from the loss scale to the unscaled norms since the last call, in order; None without any."""
        measures, self._measures = self._measures, {}
        if not measures:
            return None
        names, device = list(measures), next(iter(measures.values())).device
        table = capture(torch.stack([each.to(device) for each in measures.values()]), "the backward norms").value
        return lambda scale: {
            name: _norm(*row) / scale for name, row in zip(names, dense_array(table).tolist(), strict=True)
        }


def _norm(norm: float, least: float, most: float) -> float:
    """Infinite just where a value is not finite. Where only the squares overflow, the largest magnitude stands in."""
    if not (math.isfinite(least) and math.isfinite(most)):
        return math.inf
    return norm if math.isfinite(norm) else max(-least, most)
