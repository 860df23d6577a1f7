"""A frozen taped run opens in every release. Never rewrite tape.car.

No operator in it has to round, so every machine gives the same bits. It has a random call, two
optimizers, a shared input, and a snapshot at step 3.
"""

from pathlib import Path

import pytest

import gradstore

torch = pytest.importorskip("torch")

FROZEN = Path(__file__).with_name("tape.car")


def train(store=None):
    """The run that tape.car holds. Returns each step's gradients."""
    from contextlib import nullcontext

    from gradstore.torch import record

    torch.manual_seed(0)
    model = torch.nn.ParameterDict({"weight": torch.ones(3, 2), "bias": torch.ones(2)})
    optimizers = [torch.optim.SGD([model[name]], 2**-4) for name in ("weight", "bias")]
    scale, gradients = torch.tensor([1.0, -1.0]), []
    with record(store, "run", model, optimizers, codec="tape", snapshot_every=3) if store else nullcontext():
        for step in range(4):
            batch = torch.tensor([[step % 2, 1.0, -1.0]]) * torch.randint(1, 3, (1, 3))
            model.zero_grad()
            ((batch @ model["weight"] + model["bias"]) * scale).square().sum().backward()
            gradients.append({name: each.grad.tolist() for name, each in model.items()})
            for optimizer in optimizers:
                optimizer.step()
    return gradients


def test_the_frozen_tape_gives_the_gradients_of_its_run():
    with gradstore.open(FROZEN, "r", trust_tapes=True) as store:
        steps = list(store.replay("run", 1))
        assert [version.taped for version, _ in steps] == [True] * 4
    assert [{name: each.tolist() for name, each in gradients.items()} for _, gradients in steps] == train()
