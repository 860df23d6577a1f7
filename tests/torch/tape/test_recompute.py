"""`restore(recompute=...)` goes forward from a snapshot with the user's code, so fingerprints suffice."""

import pytest
import torch

import gradstore
from gradstore.torch import record, restore
from tests.torch.loops import assert_equal_bits, loss_of, state_of, watch
from tests.torch.tape.runs import adam


def backward(model, step):
    """It draws its batch and its dropout from the global generator, edits a weight, and advances BatchNorm."""
    model[0].bias.data.clamp_(-0.1, 0.1)
    loss_of(model).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def train(store, **options):
    states = watch(*(objects := adam()))
    with record(store, "run", *objects, snapshot_every=4, **options):
        for step in range(1, 8):
            objects[1].zero_grad()
            backward(objects[0], step)
            objects[1].step()
    return states


@pytest.mark.parametrize(
    "options",
    [{"codec": "fingerprint"}, {"codec": "tape"}, {"codec": "sign"}, {"window": 2}, {"names": "4.*"}],
    ids=str,
)
def test_each_step_is_restored_exactly(untrusting, options):
    states = train(untrusting, **options)
    for step in (7, 2, 4):
        restored = restore(untrusting, f"run@{step}", *(objects := adam()), recompute=backward)
        assert (restored.exact, restored.replayed) == (True, step % 4)
        assert_equal_bits(state_of(*objects), states[step])


def test_the_first_step_that_differs_is_named_and_nothing_is_changed(store):
    train(store, codec="fingerprint")
    objects = adam()
    before = state_of(*objects), torch.get_rng_state()

    def wrong(model, step):
        torch.rand(int(step == 6))
        backward(model, step)

    with pytest.raises(gradstore.ReplayError, match=r"different gradient of '0\.weight' than step 6 had"):
        restore(store, "run@7", *objects, recompute=wrong)
    assert_equal_bits((state_of(*objects), torch.get_rng_state()), before)
    assert not restore(store, "run@7", *objects, recompute=wrong, approximate=True).exact
