"""Optimizers from outside `torch.optim`, and lists of optimizers, restore bit for bit and without a warning."""

import copy
import random
from collections import defaultdict, deque

import bitsandbytes
import numpy as np
import prodigyopt
import pytest
import schedulefree
import torch
import torchao.optim
from torch import nn, optim

from gradstore import InvalidInputError
from gradstore import tensorlogic as tl
from gradstore.torch import audit, record, restore, weights_at
from tests.torch.loops import assert_equal_bits, assert_exact_run, mlp, train_mlp

pytestmark = pytest.mark.usefixtures("no_warnings", "uncompiled")


class Counting(optim.SGD):
    count = 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        for weight in self.param_groups[0]["params"]:
            weight.add_(weight.grad, alpha=-0.1 / self.count)


class Noisy(optim.SGD):
    """Draws from each global generator, and from three of its own."""

    def __init__(self, params):
        super().__init__(params)
        self.generators = torch.Generator().manual_seed(1), np.random.default_rng(2), random.Random(3)

    @torch.no_grad()
    def step(self):
        own, numpy, python = self.generators
        rate = 0.01 * (random.random() + np.random.rand() + numpy.random() + python.random())
        for weight in self.param_groups[0]["params"]:
            weight.sub_(weight.grad + 0.01 * torch.randn_like(weight) * torch.rand(1, generator=own), alpha=rate)


class Handmade:
    """No Optimizer. It keeps its state by `id`, in a deque, and in an attribute that its first step creates."""

    def __init__(self, params):
        self.param_groups = [{"params": list(params), "lr": 0.01, "dtype": torch.float64}]
        self.momentum, self.norms = {}, deque(maxlen=3)

    @torch.no_grad()
    def step(self, *, scale=1.0):
        [group] = self.param_groups
        self.time = getattr(self, "time", 0) + 1
        for weight in group["params"]:
            self.norms.append(weight.grad.norm().item())
            momentum = self.momentum.setdefault(id(weight), torch.zeros_like(weight, dtype=group["dtype"]))
            momentum.lerp_(weight.grad.to(group["dtype"]), 1 / self.time)
            weight.sub_(momentum, alpha=scale * group["lr"] / max(self.norms))


class Lookahead(optim.Optimizer):
    """As usually written: it skips its base's constructor, and wraps `.optimizer`."""

    def __init__(self, optimizer):
        self.optimizer, self.param_groups, self.defaults = optimizer, optimizer.param_groups, optimizer.defaults
        self.state, self.calls = defaultdict(dict), 0

    @torch.no_grad()
    def step(self):
        self.optimizer.step()
        self.calls += 1
        for weight in self.param_groups[0]["params"] if self.calls % 4 == 0 else ():
            weight.copy_(self.state[weight].setdefault("slow", weight.clone()).lerp_(weight, 0.5))


class Projector:
    def __init__(self, weight):
        self.mask = torch.rand_like(weight) < 0.5


class Projecting(optim.SGD):
    """Keeps objects in its state, as GaLore does, a count under a key that is no weight, and reads `weight.factor`."""

    def __init__(self, params):
        super().__init__(params)
        for number, weight in enumerate(self.param_groups[0]["params"]):
            weight.factor = 1 + number

    @torch.no_grad()
    def step(self):
        self.state["count"] = self.state.get("count", 0) + 1
        for weight in self.param_groups[0]["params"]:
            if weight not in self.state:
                self.state[weight] = {"projector": Projector(weight), "rate": np.float32(0.1)}
            own = self.state[weight]
            weight.sub_(weight.grad * own["projector"].mask, alpha=own["rate"] * weight.factor / self.state["count"])


def in_training(optimizer):
    optimizer.train()
    return optimizer


FOREIGN = {
    "torchao 8-bit": torchao.optim.AdamW8bit,
    "torchao 4-bit": lambda params: torchao.optim.Adam4bit(params, block_size=64),
    "torchao fp8": torchao.optim.AdamWFp8,
    "torchao stochastic rounding": lambda params: torchao.optim.AdamW8bit(params, bf16_stochastic_round=True),
    "bitsandbytes 8-bit": bitsandbytes.optim.AdamW8bit,
    "bitsandbytes Lion": lambda params: bitsandbytes.optim.Lion8bit(params, min_8bit_size=100),
    "schedule-free": lambda params: in_training(schedulefree.AdamWScheduleFree(params, warmup_steps=4)),
    "schedule-free wrapper": lambda params: in_training(schedulefree.ScheduleFreeWrapper(optim.SGD(params, 0.1, 0.5))),
    "Prodigy": lambda params: prodigyopt.Prodigy(params, d0=1e-3),
    "counting": Counting,
    "noisy": Noisy,
    "handmade": Handmade,
    "lookahead": lambda params: Lookahead(optim.Adam(params)),
    "projecting": Projecting,
}


def builder(name):
    def make():
        model = mlp().to(torch.bfloat16 if "rounding" in name else torch.float32)
        return model, FOREIGN[name](model.parameters())

    return make


@pytest.mark.parametrize("name", FOREIGN)
def test_an_optimizer_restores_from_its_class_alone_and_training_goes_on_as_it_did(store, name):
    make = builder(name)
    assert_exact_run(store, make, optimizer=type(make()[1]))


@pytest.mark.parametrize("name", ["Prodigy", "torchao stochastic rounding", "bitsandbytes 8-bit", "lookahead"])
def test_a_check_on_a_sample_of_the_weights_raises_no_false_alarm(store, monkeypatch, name):
    monkeypatch.setattr("gradstore.recording.collectors.self_check.SAMPLE_BYTES", 70_000)
    make = builder(name)
    assert_exact_run(store, make, optimizer=make()[1])


@pytest.mark.parametrize("name", ["schedule-free", "handmade", "lookahead", "counting"])
def test_an_optimizer_that_has_gone_further_is_taken_back_and_its_run_resumed(store, name):
    model, optimizer = builder(name)()
    with record(store, "run", model, optimizer):
        states = train_mlp(model, optimizer, range(1, 10))
    for step in (5, 0):
        store.set_ref("again", f"run@{step}")
        restore(store, "again", model, optimizer)
        with record(store, "again", model, optimizer):
            assert_equal_bits(train_mlp(model, optimizer, range(step + 1, 10))[9], states[9])
        assert store.info("again").history_digest == store.info("run").history_digest


@pytest.mark.slow
def test_torchao_restores_when_it_compiles_its_update(store):
    def make():
        model = nn.Linear(64, 64, bias=False, dtype=torch.bfloat16)
        return model, torchao.optim.AdamW8bit(model.parameters(), bf16_stochastic_round=True)

    with torch.compiler.set_stance("default"):
        model, optimizer = make()
        with record(store, "run", model, optimizer):
            states = train_mlp(model, optimizer, range(1, 5))
    assert_equal_bits(weights_at(store, "run@4", optimizer=torchao.optim.AdamW8bit), states[4])


def test_the_arguments_of_step_are_replayed(store):
    model, optimizer = builder("handmade")()
    with record(store, "run", model, optimizer):
        for step in range(1, 6):
            model(torch.randn(4, 64)).sum().backward()
            optimizer.step(scale=step / 3)
    assert_equal_bits(weights_at(store, "run", optimizer=Handmade), model.state_dict())
    assert "step" not in vars(optimizer)


@pytest.mark.parametrize("name", ["schedule-free", "schedule-free wrapper"])
def test_a_schedule_free_run_may_switch_to_evaluation_and_back(store, name):
    model, optimizer = builder(name)()
    with record(store, "run", model, optimizer):
        train_mlp(model, optimizer, range(1, 4))
        optimizer.eval()
        optimizer.train()
        states = train_mlp(model, optimizer, range(4, 7))
        optimizer.eval()
    assert_equal_bits(weights_at(store, "run", optimizer=type(optimizer)), states[6])
    restore(store, "run", *(fresh := builder(name)()), extra={})
    for each in (optimizer, fresh[1]):
        each.train()
    assert_equal_bits(train_mlp(*fresh, [7]), train_mlp(model, optimizer, [7]))


def test_a_scheduler_may_be_made_while_an_optimizer_without_hooks_is_recorded(store):
    model, optimizer = builder("lookahead")()
    with record(store, "run", model, optimizer):
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        states = train_mlp(model, optimizer, range(1, 6), after=scheduler.step)
    assert_equal_bits(weights_at(store, "run", optimizer=Lookahead), states[5])


def muon_and_adamw():
    model = mlp()
    matrices, others = ([each for each in model.parameters() if each.ndim == ndim] for ndim in (2, 1))
    return model, [optim.Muon(matrices), optim.AdamW(others)]


def overlapping():
    model = mlp()
    return model, [optim.Adam(model.parameters()), optim.Adam(model[0].parameters(), 0.01), Counting([model[2].bias])]


@pytest.mark.parametrize("make", [muon_and_adamw, overlapping])
def test_a_list_of_optimizers(store, make):
    assert_exact_run(store, make, optimizer=[Counting])
    assert store.info("run").step == 12


def test_a_list_may_be_restored_in_any_order_but_not_in_part(store):
    model, optimizers = overlapping()
    with record(store, "run", model, optimizers):
        train_mlp(model, optimizers, range(1, 4))
    fresh, theirs = overlapping()
    with pytest.raises(InvalidInputError, match=r"Adam and torch\.optim\.Adam and .*Counting, not torch\.optim\.Adam$"):
        restore(store, "run", fresh, theirs[0])
    restore(store, "run", fresh, theirs[::-1])
    assert_equal_bits([each.state_dict() for each in theirs], [each.state_dict() for each in optimizers])


def gan():
    model = nn.ModuleDict({"maker": nn.Linear(4, 4), "critic": nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))})
    return model, [optim.Adam(model.maker.parameters()), optim.RMSprop(model.critic.parameters())]


@pytest.mark.parametrize("period", [1, 3])
def test_a_gan_with_a_backward_pass_and_clamping_between_its_updates(store, period):
    """The maker is first in the list, but last in a step, and with a period of 3 it sits out most steps."""
    model, (making, judging) = gan()
    states, seen = {}, []
    with record(store, "run", model, [making, judging][:: 1 if period == 1 else -1], snapshot_every=4) as recorder:
        for step in range(1, 11):
            for optimizer in (judging, making)[: 1 + (step % period == 0)]:
                optimizer.zero_grad()
                model.critic(model.maker(torch.randn(8, 4))).square().mean().backward()
                seen += [model.critic[1].weight.grad.clone()] * (optimizer is judging)
                recorder.log(**{type(optimizer).__name__: step})
                optimizer.step()
                states[step] = copy.deepcopy([model.state_dict(), making.state_dict(), judging.state_dict()])
                model.critic[1].weight.data.clamp_(-0.2, 0.2)
    for step, state in states.items():
        fresh, optimizers = gan()
        assert restore(store, f"run@{step}", fresh, optimizers).exact
        assert_equal_bits([fresh.state_dict(), *(each.state_dict() for each in optimizers)], state)
        assert_equal_bits(store.get(f"run@{step}")["critic.1.weight"], seen[step - 1])
        assert store.info(f"run@{step}").meta == {"RMSprop": step} | ({} if step % period else {"Adam": step})
    assert audit(store, "run").kind == "edit"
    assert audit(store, "run", allow_edits=True).replayed == 10


def test_a_scaler_may_skip_one_optimizer_of_a_list_and_the_loop_all_of_them(store):
    (model, optimizers), scaler = muon_and_adamw(), torch.amp.GradScaler("cpu")
    with record(store, "run", model, optimizers, scaler=scaler) as recorder:
        for step in range(1, 6):
            model.zero_grad()
            scaler.scale(model(torch.randn(4, 64)).mean()).backward()
            model[0].weight.grad[0, 0] *= torch.inf if step == 2 else 1
            if step == 4:
                recorder.skip()
                continue
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
    assert [(each.step, "skipped" in each.meta) for each in store.log("run")][:4] == [
        (5, False), (4, True), (3, False), (2, True)
    ]  # fmt: skip
    assert_equal_bits(weights_at(store, "run"), model.state_dict())


def test_diverge_names_a_setting_of_the_second_optimizer(store):
    for ref, rate in (("a", 0.001), ("b", 0.002)):
        torch.manual_seed(0)
        model, optimizers = muon_and_adamw()
        with record(store, ref, model, optimizers):
            train_mlp(model, optimizers, [1, 2])
            optimizers[1].param_groups[0]["lr"] = rate
            train_mlp(model, optimizers, [3, 4])
    found = tl.diverge(store, "a", "b")
    assert (found.step, found.cause, found.settings) == (3, "settings", {"1:groups/0/lr": (0.001, 0.002)})


def test_an_optimizer_that_was_not_named_is_warned_of_once(store):
    model, (named, unnamed) = muon_and_adamw()
    with record(store, "run", model, named):
        train_mlp(other := mlp(), optim.SGD(other.parameters()), [1])
        with pytest.warns(UserWarning, match=r"AdamW steps '0\.bias'.*Pass all optimizers in a list"):
            train_mlp(model, [named, unnamed], [1])
        train_mlp(model, [named, unnamed], [2])
