import pytest
import torch

import gradstore
from gradstore.torch import audit, record, restore
from tests.torch.loops import assert_equal_bits, network, plain_step, state_of, watch


@pytest.mark.parametrize("codec", ["quantize", gradstore.Compressor("topk:ratio=0.5", "residual", warmup=2)], ids=str)
def test_a_lossy_run_restores_exactly_at_its_snapshots_and_between_them_only_if_asked(store, codec):
    def make():
        model = network()
        return model, torch.optim.SGD(model.parameters(), lr=0.05)

    model, optimizer = make()
    states = watch(model, optimizer)
    with record(store, "run", model, optimizer, codec=codec, snapshot_every=10):
        for _ in range(19):
            plain_step(model, optimizer)
    assert store.info("run").tensors["0.weight"].error > 0

    model, optimizer = make()
    assert restore(store, "run@10", model, optimizer).exact
    assert_equal_bits(state_of(model, optimizer), states[10])
    with pytest.raises(gradstore.NoPayloadError, match=r"step 11 holds only an approximation.*snapshot at step 10"):
        restore(store, "run", model, optimizer)
    with pytest.raises(gradstore.NoPayloadError, match="only an approximation"):
        audit(store, "run")

    restored = restore(store, "run", model, optimizer, approximate=True)
    start, goal = (states[step]["model"]["0.weight"] for step in (10, 19))
    assert (restored.exact, restored.replayed) == (False, 9)
    assert 0 < (model[0].weight - goal).norm() < 0.2 * (start - goal).norm()
