"""Optimizers that hold other objects, and loops that hold their optimizers in unusual ways."""

import multiprocessing
import warnings

import numpy as np
import pytest
import torch
from torch import nn, optim

from gradstore.torch import audit, record, record_all, restore, weights_at
from tests.helpers import hiding_the_heap
from tests.torch.loops import assert_equal_bits, assert_exact_run, mlp, train_mlp

pytestmark = pytest.mark.filterwarnings("error", "ignore:Detected call of")


class Scheduled(optim.AdamW):
    def __init__(self, parameters, report):
        super().__init__(parameters, 0.1)
        self.scheduler, self.report = optim.lr_scheduler.ExponentialLR(self, 0.9), report

    def step(self):
        super().step()
        self.scheduler.step()
        self.report(self.param_groups[0]["lr"])


class Noam:
    def __init__(self, parameters):
        self.optimizer, self.count = optim.Adam(parameters), 1

    def step(self):
        self.optimizer.param_groups[0]["lr"] = 0.01 / self.count
        self.optimizer.step()
        self.count += 1


class AutoClip(optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, 0.1)
        self.norms = [each / 100 for each in range(995)]

    def step(self):
        weights = self.param_groups[0]["params"]
        self.norms.append(nn.utils.clip_grad_norm_(weights, np.mean(self.norms[-9:]) / 100).item())
        for each in weights:
            each.grad *= getattr(each, "_rate_factor", 1)
        super().step()


@pytest.mark.parametrize("kind", [Scheduled, Noam, AutoClip])
def test_a_scheduler_counter_or_long_log_in_the_optimizer_is_part_of_its_state(store, kind):
    def make():
        model = mlp()
        model[0].weight._rate_factor = 3
        return model, Scheduled(model.parameters(), float) if kind is Scheduled else kind(model.parameters())

    assert_exact_run(store, make, optimizer=make()[1] if kind is Scheduled else kind)


def test_a_check_does_not_report_to_the_users_list(store):
    rates, model = [], mlp()
    with record(store, "run", model, optimizer := Scheduled(model.parameters(), rates.append)):
        train_mlp(model, optimizer, range(1, 6))
    assert len(rates) == 5
    with pytest.raises(ValueError, match="pass an instance"):
        weights_at(store, "run", optimizer=Scheduled)


def test_an_optimizer_that_is_listed_beside_its_holder_is_warned_of(store):
    model = mlp()
    outer = AutoClip(model.parameters())
    outer.inner = optim.Adam(model.parameters())
    with (
        pytest.warns(UserWarning, match="another optimizer's state"),
        record(store, "run", model, [outer, outer.inner]),
    ):
        train_mlp(model, outer.inner, [1])


def test_a_weight_that_is_larger_than_the_sample_is_checked_too(store, monkeypatch):
    class NoisyOnMatrices(optim.SGD):
        def step(self):
            for each in self.param_groups[0]["params"]:
                each.data += np.random.default_rng().random() * (each.ndim == 2)

    monkeypatch.setattr("gradstore.recording.collectors.self_check.SAMPLE_BYTES", 4096)
    optimizer = NoisyOnMatrices((model := mlp()).parameters())
    with pytest.warns(UserWarning, match="cannot be restored"), record(store, "run", model, optimizer):
        train_mlp(model, optimizer, [1, 2, 3])


def test_each_optimizer_of_a_list_has_its_own_autocast(store):
    model = mlp()
    first, second = optim.Adafactor(model[0].parameters()), optim.Adafactor(model[2].parameters())
    with record(store, "run", model, [first, second]):
        for _ in range(3):
            model(torch.randn(64)).sum().backward()
            with torch.autocast("cpu"):
                first.step()
            second.step()
    assert_equal_bits(weights_at(store, "run"), model.state_dict())


def test_unfreezing_a_weight_of_the_second_optimizer_is_warned_of(store):
    model = mlp()
    model[2].bias.requires_grad_(False)
    optimizers = [optim.SGD(model[at].parameters(), 0.1) for at in (0, 2)]
    with record(store, "run", model, optimizers, names=["0.*", "2.weight"]):
        train_mlp(model, optimizers, [1])
        model[2].bias.requires_grad_()
        with pytest.warns(UserWarning, match="'2.bias' is trained from step 2"):
            train_mlp(model, optimizers, [2])


class Average:
    """One flat vector, which begins at step 2."""

    def __init__(self):
        self.state = {}

    def add(self, model):
        self.state["count"] = self.state.get("count", 0) + 1
        if self.state["count"] >= 2:
            self.state["flat"] = nn.utils.parameters_to_vector(model.parameters()).detach() + self.state.get("flat", 0)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_a_flat_average_that_begins_late_is_not_a_step_behind(store):
    average, optimizer = Average(), optim.SGD((model := mlp()).parameters(), 0.1)
    with record(store, "run", model, optimizer, snapshot_every=2, extra=[average]):
        train_mlp(model, optimizer, range(1, 6), after=lambda: average.add(model))
    assert [store.get(f"run@{step}", attachment="resume")["extra:0"]["count"] for step in (2, 4)] == [2, 4]


def test_an_extra_that_fails_costs_only_the_resume_points(store):
    average, optimizer = Average(), optim.SGD((model := mlp()).parameters(), 0.1)
    with (
        pytest.warns(UserWarning, match="keeps no extras"),
        record(store, "run", model, optimizer, snapshot_every=2, extra=[average]),
    ):
        average.state_dict = lambda: 1 / 0
        train_mlp(model, optimizer, range(1, 6))
    assert audit(store, "run").replayed == 5


def test_a_forked_child_does_not_write_into_the_run(store):
    optimizer = optim.SGD((model := nn.Linear(64, 2)).parameters(), 0.1)

    def train_in_child():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        train_mlp(model, optimizer, range(9))

    with record(store, "run", model, optimizer), warnings.catch_warnings(action="ignore"):
        train_mlp(model, optimizer, [1])
        child = multiprocessing.get_context("fork").Process(target=train_in_child, daemon=True)
        child.start()
        child.join(30)
        states = train_mlp(model, optimizer, [2])
    assert (child.exitcode, store.info("run").step) == (0, 2)
    assert_equal_bits(weights_at(store, "run"), states[2])


@pytest.fixture
def recording(store):
    with hiding_the_heap(), record_all(store, "run", notify=lambda line: None) as recording:
        yield recording


def test_a_new_head_stays_in_the_run_and_a_larger_model_starts_another(store, recording):
    model = mlp()
    states = train_mlp(model, optim.Adam(model.parameters()), [1, 2])
    model[2] = nn.Linear(64, 3)
    states |= train_mlp(model, optim.Adam(model.parameters()), [3, 4])
    larger = nn.Sequential(model, nn.Linear(3, 1))
    last = train_mlp(larger, optim.Adam(larger.parameters()), [1])[1]
    recording.close()
    assert_equal_bits({step: weights_at(store, f"run@{step}") for step in states}, states)
    assert_equal_bits(weights_at(store, "run-2"), last)


def test_optimizers_of_the_same_weights_that_take_turns_are_both_kept(store, recording):
    model = mlp()
    optimizers = [optim.Adam(model.parameters()), optim.Adam(model[2].parameters())]
    train_mlp(model, optimizers, range(1, 5))
    recording.close()
    assert restore(store, "run", model, optimizers).exact


def test_master_weights_are_recorded_with_their_model(store, recording):
    model = nn.Linear(4, 1).bfloat16()
    masters = [each.detach().float().requires_grad_() for each in model.parameters()]
    optimizer = optim.SGD(masters, 0.1)
    model(torch.ones(4).bfloat16()).backward()
    for master, weight in zip(masters, model.parameters(), strict=True):
        master.grad = weight.grad.float()
    optimizer.step()
    recording.close()
    assert list(weights_at(store, "run")) == ["weight", "bias"]
    assert_equal_bits(list(weights_at(store, "run", trained=True).values()), masters)
