"""Frozen recorded runs open in every release. Never rewrite recorded-run.car.

They have what format 2 adds to a run: a budget, digests of the optimizer's state, observations of modules, and weight
digests that are stored as patches. No operator in them has to round, so every machine gives the same bits.
"""

from contextlib import nullcontext
from pathlib import Path

import pytest

import gradstore
from gradstore import tensorlogic as tl

torch = pytest.importorskip("torch")

FROZEN = Path(__file__).with_name("recorded-run.car")


class Experts(torch.nn.ModuleList):
    def forward(self, batch, chosen):
        return self[chosen](batch).sum()


def train(store=None, ref="good"):
    """A run that the file holds. The run "bad" changes the activation of an expert at step 3."""
    from gradstore.torch import record

    model = Experts(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()) for _ in range(120))
    for each in model.parameters():
        torch.nn.init.ones_(each)
    optimizer = torch.optim.SGD(model.parameters(), 2**-4, momentum=0.5)
    with record(store, ref, model, optimizer, modules=True, max_bytes=10**8) if store else nullcontext():
        for step in range(1, 5):
            if (ref, step) == ("bad", 3):
                model[1][1].forward = torch.square
            optimizer.zero_grad()
            model(torch.full((4,), float(step)), step % 2).backward()
            optimizer.step()
    return model


def test_the_frozen_run_restores_and_passes_its_audit():
    from gradstore.torch import audit, weights_at

    assert b"patches" in FROZEN.read_bytes()
    with gradstore.open(FROZEN, "r") as store:
        torch.testing.assert_close(weights_at(store, "good@4"), dict(train().state_dict()), rtol=0, atol=0)
        assert str(audit(store, "good")) == "steps 0 to 4 follow from each other bit for bit"
        assert {"budget", "optimizer", "observations"} <= set(store.info("good").attachments)


def test_the_frozen_runs_name_the_module_in_which_they_differ():
    with gradstore.open(FROZEN, "r") as store:
        found = tl.diverge(store, "good", "bad")
    assert (found.step, found.source, found.module, found.phase) == (3, "computation", "1.1", "forward")
