"""Small real training loops, and ways to compare and forge their runs."""

import copy
import inspect
import random

import numpy as np
import pytest
import torch
from torch import nn, optim

import gradstore
from gradstore.recording.weight_digests import differences
from gradstore.torch import audit, record, restore
from gradstore.torch.objects import TorchObjects

OPTIMIZERS = [each for each in vars(optim).values() if isinstance(each, type) and each.__name__ != "Optimizer"]
OPTIONS = {
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.01},
    "Adam": {"amsgrad": True},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Adagrad": {"initial_accumulator_value": 0.1},
    "LBFGS": {"max_iter": 3, "history_size": 4, "lr": 0.05},
}


def optimizer_cases(*variants):
    """Parameters for `build`: each class of torch.optim, with each pair of a dtype and flags that it accepts."""
    return [
        pytest.param(kind, dtype, flags, id=f"{kind.__name__}-{str(dtype)[6:]}-{''.join(flags)}")
        for kind in OPTIMIZERS
        for dtype, flags in variants
        if set(flags) <= set(inspect.signature(kind).parameters)
    ]


def build(kind, dtype, flags, device="cpu"):
    model = (nn.Embedding(30, 6, sparse=True, dtype=dtype) if kind is optim.SparseAdam else network(dtype)).to(device)
    parameters = [each for each in model.parameters() if each.ndim == 2 or kind.__name__ != "Muon"]
    return model, kind(parameters, **{"lr": 0.01} | OPTIONS.get(kind.__name__, {}) | flags)


def train_built(model, optimizer, steps):
    """Train what `build` returned."""

    def closure():
        model.zero_grad()
        if isinstance(model, nn.Embedding):
            loss = (model(torch.randint(30, (20,), device=model.weight.device)) - 1).square().sum()
        else:
            loss = loss_of(model)
        loss.backward()
        return loss

    for _ in range(steps):
        if isinstance(optimizer, optim.LBFGS):
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()


def network(dtype=torch.float32):
    layers = nn.Linear(8, 24), nn.BatchNorm1d(24), nn.Tanh(), nn.Dropout(0.1), nn.Linear(24, 3)
    return nn.Sequential(*layers).to(dtype)


def loss_of(model):
    weight = next(model.parameters())
    x = torch.randn(16, 8, device=weight.device).to(weight.dtype)
    return (model(x) - x[:, :3]).square().mean()


def plain_step(model, optimizer):
    optimizer.zero_grad()
    loss_of(model).backward()
    optimizer.step()


class Poison(nn.Module):
    """Passes its input on. While `armed`, its backward pass turns one value into NaN."""

    armed = False

    def forward(self, x):
        x = x.clone()
        if self.armed:
            x.register_hook(
                lambda gradient: gradient.index_put((torch.tensor(0), torch.tensor(0)), gradient[0, 0] * torch.nan)
            )
        return x


def deep_network():
    """A NaN from its `Poison`, which is layer 3, reaches layer 2 first, and then layer 0."""
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), Poison(), nn.Tanh(), nn.Linear(16, 3))


def state_of(model, optimizer):
    return copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})


def assert_equal_bits(ours, theirs):
    assert differences(ours, theirs) == {}


def watch(model, optimizer):
    """A list that gains the state just after each step; attach it before the recorder."""
    states = [state_of(model, optimizer)]
    optimizer.register_step_post_hook(lambda *_: states.append(state_of(model, optimizer)))
    return states


def assert_restores(store, make, states, steps, **checks):
    """Each step comes back into fresh objects, and the run passes its audit."""
    for step in steps:
        model, optimizer = make()
        assert restore(store, f"run@{step}", model, optimizer).exact
        assert_equal_bits(state_of(model, optimizer), states[step])
    report = audit(store, "run", **checks)
    assert (report.ok, report.exact, report.replayed) == (True, True, len(states) - 1), report


def mlp():
    """Its matrices are large enough for optimizers to quantize their state."""
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))


def train_mlp(model, optimizers, steps, after=lambda: None):
    """The model's state after each of the numbered steps. A step's number seeds its batch and the generators."""
    states = {}
    for step in steps:
        torch.manual_seed(step), random.seed(step), np.random.seed(step)
        model.zero_grad()
        model(torch.randn(8, 64).to(next(model.parameters()).dtype)).square().mean().backward()
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            optimizer.step()
        states[step] = model_state(model)
        after()
    return states


def model_state(model):
    """A copy of the `state_dict`, with the inner tensors of each tensor subclass."""
    return copy.deepcopy(TorchObjects().describe(model.state_dict()))


def assert_exact_run(store, make, options=None, **checks):
    """Recording changes no result, and from each restored step the training goes on exactly as it did."""
    torch.manual_seed(0)
    states = train_mlp(*make(), range(1, 13))
    torch.manual_seed(0)
    model, optimizers = make()
    with record(store, "run", model, optimizers, snapshot_every=5, **options or {}):
        assert_equal_bits(train_mlp(model, optimizers, range(1, 13)), states)
    for step in (3, 5, 9):
        model, optimizers = make()
        assert restore(store, f"run@{step}", model, optimizers).exact
        assert_equal_bits(model_state(model), states[step])
        assert_equal_bits(train_mlp(model, optimizers, range(step + 1, 13))[12], states[12])
    report = audit(store, "run", **checks)
    assert (report.ok, report.exact, report.replayed) == (True, True, 12), report


def forge(store, step, change):
    """Copy "run" to "forged" with all hashes right, after `change(gradients, attachments)` at one step."""
    for version, gradients in store.replay("run"):
        values = {name: store.get(version, attachment=name) for name in version.attachments}
        if version.step == step:
            change(gradients, values)
        chained = {
            name: gradstore.Attachment(each, chained=name in ("settings", "marks", "edits"))
            for name, each in values.items()
        }
        store.put(gradients, ref="forged", step=version.step, attachments=chained)
