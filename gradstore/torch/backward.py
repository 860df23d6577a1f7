"""Measure each gradient as the backward pass finishes it: before clipping, unscaling or a skipped step hides it."""

import math

import torch


class BackwardNorms:
    """Holds the measures on their device until `take`, so that a hook never waits for a GPU."""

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

    def take(self, loss_scale: float) -> dict[str, float]:
        """The norms of the unscaled gradients since the last call, in the order in which they came."""
        measures, self._measures = self._measures, {}
        return {name: _norm(*each.tolist()) / loss_scale for name, each in measures.items()}


def _norm(norm: float, least: float, most: float) -> float:
    """Infinite just where a value is not finite. Where only the squares overflow, the largest magnitude stands in."""
    if not (math.isfinite(least) and math.isfinite(most)):
        return math.inf
    return norm if math.isfinite(norm) else max(-least, most)
