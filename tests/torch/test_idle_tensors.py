"""A model in which few of many tensors train in a step, as experts do."""

import numpy as np
import pytest
import torch
from torch import nn

import gradstore
from gradstore import tensorlogic as tl
from gradstore.recording.loop import Watch
from gradstore.torch import audit, record, restore
from gradstore.torch.live import LiveModel
from gradstore.torch.loop import TorchLoop
from gradstore.values import pytorch

EXPERTS, IDLE = 120, 7


def build(count=EXPERTS):
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Linear(4, 4) for _ in range(count))
    return model, torch.optim.AdamW(model.parameters())


def train(model, optimizer, step):
    optimizer.zero_grad()
    chosen = range(len(model)) if step == 1 else (10 + step, 50 + step)
    sum(model[each](torch.full((4,), step / 3)).square().sum() for each in chosen).backward()
    optimizer.step()


def replace_data(model, _):
    model[IDLE].bias.data = torch.ones(4)


def transpose(model, _):
    model[IDLE].weight.data = model[IDLE].weight.data.t()


def shorten(model, _):
    model[IDLE].bias.data = model[IDLE].bias.data[:2]


def reallocate(model, _):
    storage = model[IDLE].bias.untyped_storage()
    storage.resize_(0), storage.resize_(4096), model[IDLE].bias.data.fill_(3)


def replace_parameter(model, optimizer):
    model[IDLE].bias = optimizer.param_groups[0]["params"][2 * IDLE + 1] = nn.Parameter(torch.ones(4))


def state_of(model, optimizer):
    return optimizer.state[model[IDLE].bias]


EDITS = {
    "through .data": lambda model, _: model[IDLE].bias.data.clamp_(max=-1),
    "through NumPy": lambda model, _: np.copyto(model[IDLE].bias.detach().numpy(), 2),
    "new data": replace_data,
    "other strides": transpose,
    "another shape": shorten,
    "a storage that was freed": reallocate,
    "a new parameter": replace_parameter,
    "a new buffer": lambda model, _: model[IDLE].register_buffer("count", torch.ones(2)),
    "a frozen weight": lambda model, _: model[IDLE].requires_grad_(False),
    "state, in place": lambda *both: state_of(*both)["exp_avg"].data.add_(1),
    "state, replaced": lambda *both: state_of(*both).update(exp_avg=torch.ones(4)),
    "state, cleared": lambda *both: state_of(*both).clear(),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_change_to_an_idle_tensor_is_recorded_as_it_is_without_any_shortcut(store, monkeypatch, name):
    for ref in ("quick", "thorough"):
        model, optimizer = build(60)
        with record(store, ref, model, optimizer, check_bytes=0):
            for step in range(1, 6):
                if step == 4:
                    EDITS[name](model, optimizer)
                train(model, optimizer, step)
        monkeypatch.setattr(TorchLoop, "new_watch", Watch)
        monkeypatch.setattr(TorchLoop, "updated_entries", lambda *_: None)
        monkeypatch.setattr(LiveModel, "watch_structure", lambda _: None)
    for quick, thorough in zip(store.log("quick"), store.log("thorough"), strict=True):
        assert quick.history_digest == thorough.history_digest
        assert quick.attachments.keys() == thorough.attachments.keys()
        assert store.get(quick, attachment="optimizer") == store.get(thorough, attachment="optimizer")
    assert len(store.info("quick@4").attachments) > len(store.info("quick@3").attachments) or name == "a frozen weight"
    assert audit(store, "quick", allow_edits=True).ok


def test_an_idle_weight_that_shares_memory_with_a_trained_one_has_its_true_digest(store):
    model, optimizer = build(60)
    model[IDLE].bias.data = model[13].bias.data
    with record(store, "run", model, optimizer, codec="fingerprint"):
        for step in range(1, 5):
            train(model, optimizer, step)
    assert "edits" not in store.info("run@4").attachments


def test_the_work_of_a_step_follows_what_it_trained(tmp_path, monkeypatch):
    def cost(count):
        model, optimizer = build(count)
        with gradstore.open(tmp_path / str(count)) as store, record(store, "run", model, optimizer) as recorder:
            for step in range(1, 5):
                train(model, optimizer, step)
            recorder.end_step(), calls.clear()
            train(model, optimizer, 5)
            return len(calls)

    calls, source = [], pytorch.source
    monkeypatch.setattr(pytorch, "source", lambda tensor: (calls.append(1), source(tensor))[1])
    assert cost(60) == cost(EXPERTS)


def test_weight_digests_are_patched_and_outlive_expiry_gc_and_a_partial_export(tmp_path, store):
    model, optimizer = build()
    with record(store, "run", model, optimizer, check_bytes=0, snapshot_every=10, backward=True):
        for step in range(1, 21):
            train(model, optimizer, step)
    patches = [len(each._node.attachments["marks"].links()) for each in store.log("run")]
    assert (min(patches), max(patches)) == (1, 18)  # a page of the whole, 16 patches and their index
    expected = store.get("run@15", attachment="marks")
    assert restore(store, "run@15", *build()).exact
    assert not tl.scan(store, "run", names="7.bias")
    store.export_car("run@15", tmp_path / "tip.car", depth=1)
    store.expire("run", keep_last=1), store.gc()
    assert store.verify(deep=True).ok
    with gradstore.open(tmp_path / "tip.car", "r") as partial:
        assert partial.get(store.info("run@15").cid, attachment="marks") == expected
