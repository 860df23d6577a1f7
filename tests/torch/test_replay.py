"""Every optimizer, and every way of driving one, restores bit for bit."""

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

import gradstore
from gradstore.torch import audit, record, restore
from tests.torch.loops import (
    assert_equal_bits,
    assert_restores,
    build,
    loss_of,
    network,
    optimizer_cases,
    plain_step,
    state_of,
    train_built,
    watch,
)

VARIANTS = optimizer_cases((torch.bfloat16, {}), (torch.float32, {"foreach": True}), (torch.float32, {"fused": True}))
CASES = optimizer_cases((torch.float32, {}))
CASES += [pytest.param(*each.values, id=each.id, marks=pytest.mark.slow) for each in VARIANTS]


@pytest.mark.parametrize(("kind", "dtype", "flags"), CASES)
def test_every_optimizer_of_torch_optim(store, kind, dtype, flags):
    model, optimizer = build(kind, dtype, flags)
    states = watch(model, optimizer)
    with record(store, "run", model, optimizer, snapshot_every=110):
        train_built(model, optimizer, 112)
    assert all(each.isfinite().all() for each in model.parameters())
    assert_restores(store, lambda: build(kind, dtype, flags), states, [0, 100, 112])


def adamw(model=None, **options):
    model = model or network()
    return model, optim.AdamW(model.parameters(), **{"lr": 0.01} | options)


def test_one_cycle_with_clipping_accumulation_autocast_and_closures(store):
    def make():
        model, optimizer = adamw()
        return model, optimizer, optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=101)

    model, optimizer, scheduler = make()
    states, consumed = watch(model, optimizer), []

    def closure():
        optimizer.zero_grad(set_to_none=False)
        for _ in range(3):
            with torch.autocast("cpu", torch.bfloat16):
                loss = loss_of(model)
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        consumed.append({name: each.grad.clone() for name, each in model.named_parameters()})
        return loss

    with record(store, "run", model, optimizer):
        for step in range(100):
            optimizer.step(closure) if step % 2 else optimizer.step(closure=closure)
            scheduler.step()
    assert_equal_bits([value for _, value in store.replay("run")], [{}, *consumed])
    assert_restores(store, lambda: make()[:2], states, [37, 100])


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_with_overflows(store, fused):
    model, optimizer = adamw(fused=fused)
    scaler, states = torch.amp.GradScaler("cpu", growth_interval=20), [state_of(model, optimizer)]
    scales = []
    with record(store, "run", model, optimizer, scaler=scaler, snapshot_every=50, extra={"scaler": scaler}):
        for step in range(1, 101):
            optimizer.zero_grad()
            scaler.scale(loss_of(model) * (1e38 if step in (1, 50, 77) else 1)).backward()
            scaler.step(optimizer)
            states.append(state_of(model, optimizer))
            scaler.update()
            scales.append(scaler.state_dict())
    assert [version.step for version in store.log("run") if version.meta.get("skipped")] == [77, 50, 1]
    assert "step" not in vars(scaler)
    assert_restores(store, lambda: adamw(fused=fused), states, [1, 49, 77, 100])
    restore(store, "run@50", model, optimizer, extra={"scaler": scaler})
    assert scaler.state_dict() == scales[49]


class Awkward(nn.Module):
    """Tied, frozen, sometimes unused and channels-last weights."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(12, 8), nn.Linear(8, 12, bias=False)
        self.head.weight = self.embed.weight
        self.frozen, self.sometimes, self.late = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8), nn.Linear(8, 8)
        self.conv = nn.Conv2d(5, 7, 3).to(memory_format=torch.channels_last)

    def forward(self, step):
        ids = torch.randint(12, (9,))
        hidden = self.late(self.frozen(self.embed(ids)))
        logits = self.head(self.sometimes(hidden) if step % 3 == 0 else hidden)
        return nn.functional.cross_entropy(logits, ids) + self.conv(torch.randn(1, 5, 4, 4)).square().mean()


@pytest.mark.parametrize("kind", [optim.AdamW, optim.Adafactor])
def test_tied_frozen_and_unused_weights_a_tensor_rate_and_a_group_added_later(store, kind):
    def make():
        model = Awkward()
        first = [each for name, each in model.named_parameters() if not name.startswith("late")]
        return model, kind([*first, torch.ones(2, requires_grad=True)], lr=torch.tensor(0.01))

    model, optimizer = make()
    states = watch(model, optimizer)
    with record(store, "run", model, optimizer):
        for step in range(1, 101):
            if step == 40:
                optimizer.add_param_group({"params": model.late.parameters(), "lr": 0.002})
            model.zero_grad()
            optimizer.zero_grad()
            (model(step) * optimizer.param_groups[0]["params"][-1].square().sum()).backward()
            optimizer.step()
            optimizer.param_groups[0]["lr"].mul_(0.99)
    assert set(store.get("run@1")) == {"embed.weight", "conv.weight", "conv.bias", "optimizer:0.7"}
    assert {"sometimes.bias", "late.bias"} < set(store.get("run@42"))
    assert_restores(store, make, states, [39, 100])
    Awkward().load_state_dict(gradstore.torch.weights_at(store, "run@7"))


def test_compile_and_ddp_leave_no_prefix(store, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model, optimizer = adamw()
    states = watch(model, optimizer)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/rendezvous", rank=0, world_size=1)
    try:
        wrapped = torch.compile(nn.parallel.DistributedDataParallel(model), backend="aot_eager")
        with record(store, "run", wrapped, optimizer):
            for _ in range(100):
                plain_step(wrapped, optimizer)
    finally:
        torch.distributed.destroy_process_group()
    assert list(store.get("run")) == [name for name, _ in model.named_parameters()]
    assert_restores(store, adamw, states, [100])
    model[0] = torch.compile(model[0], backend="eager")
    restore(store, "run@9", model)
    assert torch.equal(model[0].weight, states[9]["model"]["0.weight"])


class Halving(optim.Adam):
    def __init__(self, params, factor=0.5):
        super().__init__(params, lr=0.01)
        self.factor = factor

    def step(self, closure=None):
        for each in self.param_groups[0]["params"]:
            each.grad.mul_(self.factor)
        super().step()


def test_a_subclass_is_recorded_once_a_step_and_must_be_passed_to_the_audit(store):
    def make():
        model = network()
        return model, Halving(model.parameters())

    optim.Adam(network().parameters())  # only now does Adam's own step fire hooks too
    (model, optimizer), states = make(), []
    with record(store, "run", model, optimizer) as recorder:
        with pytest.raises(AttributeError), pytest.warns(UserWarning, match="no parameter has a gradient at step 1"):
            optimizer.step()
        for _ in range(10):
            states.append(state_of(model, optimizer))
            plain_step(model, optimizer)
    assert recorder.step == store.info("run").step == 10
    assert_restores(store, make, [*states, state_of(model, optimizer)], [10], optimizer=Halving)
    with pytest.raises(gradstore.InvalidInputError, match="Halving; pass that class"):
        audit(store, "run")


def test_rates_and_betas_may_be_tensors_and_parameters_named(store):
    def make():
        model, (lr, *betas) = network(), map(torch.tensor, (0.01, 0.9, 0.99))
        return model, optim.Adam(model.named_parameters(), lr=lr, betas=tuple(betas))

    model, optimizer = make()
    states = watch(model, optimizer)
    with record(store, "run", model, optimizer):
        for _ in range(3):
            plain_step(model, optimizer)
    assert_restores(store, make, states, [3])


def test_a_rate_that_computes_in_float32_gets_a_warning(store):
    with pytest.warns(UserWarning, match=r"NumPy float32.*convert it with float\(\)"):
        record(store, "run", *adamw(lr=np.float32(0.01))).close()


def test_a_closure_may_return_a_numpy_loss(store):
    model, optimizer = build(optim.LBFGS, torch.float32, {"line_search_fn": "strong_wolfe"})

    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        return loss.detach().numpy()

    with record(store, "run", model, optimizer):
        optimizer.step(closure)
    assert restore(store, "run", model).replayed == 1


def test_a_pre_hook_that_is_added_later_still_runs_before_the_gradients_are_taken(store):
    model, optimizer = adamw()
    states = watch(model, optimizer)
    with record(store, "run", model, optimizer):
        optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(model.parameters(), 1e-3))
        for _ in range(3):
            plain_step(model, optimizer)
    assert "register_step_pre_hook" not in vars(optimizer)
    assert_restores(store, adamw, states, [3])


def test_fused_sgd_restores_although_an_overflow_in_its_first_step_leaves_its_momentum_uninitialised(store):
    model, scaler = network(), torch.amp.GradScaler("cpu")
    optimizer = optim.SGD(model.parameters(), momentum=0.9, fused=True)
    with record(store, "run", model, optimizer, scaler=scaler):
        for factor in (1e38, 1):
            optimizer.zero_grad()
            scaler.scale(loss_of(model) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
    assert restore(store, "run", model).replayed == 1


def test_a_buffer_that_the_optimizer_trains_is_among_the_weights(store):
    model = nn.BatchNorm1d(3)
    record(store, "run", model, optim.SGD([model.running_var.requires_grad_()])).close()
    assert_equal_bits(gradstore.torch.weights_at(store, "run"), model.state_dict())


def test_replay_sets_the_recorded_number_of_threads_and_puts_it_back(store):
    model, threads = nn.Linear(300, 301, dtype=torch.bfloat16), torch.get_num_threads()
    optimizer = optim.Adafactor(model.parameters())
    try:
        torch.set_num_threads(3)
        with record(store, "run", model, optimizer):
            for _ in range(10):
                for each in model.parameters():
                    each.grad = torch.randn_like(each)
                optimizer.step()
        torch.set_num_threads(1)
        seen = []
        with register_optimizer_step_pre_hook(lambda *_: seen.append(torch.get_num_threads())):
            assert audit(store, "run").ok
        assert (seen, torch.get_num_threads()) == ([3] * 10, 1)
    finally:
        torch.set_num_threads(threads)
