"""Warnings about steps on an accelerator that may not replay exactly."""

from collections.abc import Collection, Iterator, Mapping

import torch
from torch.optim import Adagrad, Optimizer, SparseAdam

_CONSEQUENCE = "The run may restore only at its snapshots"


def replay_warnings(
    optimizer: Optimizer, devices: Collection[torch.device], gradients: Mapping[str, torch.Tensor]
) -> Iterator[str]:
    for kind in {device.type for device in devices} - {"cpu", "cuda"}:
        yield f"gradstore has not been tested on {kind} devices. {_CONSEQUENCE}; `audit` its first steps to find out"
    sums_in_order = torch.are_deterministic_algorithms_enabled() or isinstance(optimizer, Adagrad | SparseAdam)
    if not sums_in_order and any(
        getattr(each, "is_sparse", False) and not each.is_cpu and not each.is_coalesced() for each in gradients.values()
    ):
        yield (
            f"on a GPU, {type(optimizer).__name__} adds the repeated rows of a sparse gradient in no fixed order. "
            f"{_CONSEQUENCE}; call torch.use_deterministic_algorithms(True) to make every step exact"
        )
