"""Observing a model's tensors with the kernels gives what the host gives, and does not disturb the model."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from gradstore.runs.observations import Observation
from gradstore.torch.observing.tensors import Measurer


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_is_told_from_the_infinities_of_a_mask(device, kernels, dtype):
    for values, has_nan in (([1, -torch.inf, torch.inf], False), ([1, -torch.inf, torch.nan], True)):
        row = Observation("output", "", "", "", *Measurer()(torch.tensor(values, dtype=dtype, device=device))())
        assert (row.nonfinite, row.has_nan) == (2, has_nan)


def test_selective_checkpointing_does_not_save_the_operators_that_measure(device, kernels):
    """Only the forward pass is observed, so the recomputation would get those results in place of its own."""
    layer, x = nn.Linear(2, 2, device=device), torch.randn(2, 2, device=device)
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.cat.default, torch.ops.aten.amax.default])

    def block(x):
        y = layer(x)
        if next(is_observed, False):
            Measurer()(y)
        return torch.cat([y, y]).amax(0).sin().sum()

    is_observed = iter([True])
    [found] = torch.autograd.grad(checkpoint(block, x, use_reentrant=False, context_fn=contexts), layer.weight)
    assert torch.equal(found, torch.autograd.grad(block(x), layer.weight)[0])
