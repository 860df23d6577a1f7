"""Small real training loops, and ways to compare and forge their runs."""

import copy

import torch
from torch import nn

import gradstore
from gradstore.recording.marks import differences
from gradstore.torch import audit, restore


def network(dtype=torch.float32):
    layers = nn.Linear(8, 24), nn.BatchNorm1d(24), nn.Tanh(), nn.Dropout(0.1), nn.Linear(24, 3)
    return nn.Sequential(*layers).to(dtype)


def loss_of(model):
    x = torch.randn(16, 8).to(next(model.parameters()).dtype)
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
