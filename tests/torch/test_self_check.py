"""What is recorded without a warning restores exactly, and nothing that cannot be described ends training."""

import itertools
import threading
import tracemalloc
import warnings

import pytest
import torch
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

import gradstore
from gradstore import ReplayError
from gradstore.torch import audit, record, restore, weights_at
from gradstore.torch.rules import TorchRules
from tests.torch.loops import assert_equal_bits, forge, mlp, train_mlp

pytestmark = pytest.mark.usefixtures("no_warnings")

UPDATES = 0
LIVE = {}


class Hiding(optim.SGD):
    """Its rate comes from `divisor()`, whose state gradstore cannot record."""

    @torch.no_grad()
    def step(self):
        divisor = self.divisor()
        for weight in self.param_groups[0]["params"]:
            weight.add_(weight.grad, alpha=-0.1 / divisor)


class InAGlobal(Hiding):
    def divisor(self):
        global UPDATES
        return (UPDATES := UPDATES + 1)


class InTheClass(Hiding):
    updates = 0

    def divisor(self):
        InTheClass.updates += 1
        return InTheClass.updates


class InAnIterator(Hiding):
    def __init__(self, params):
        super().__init__(params)
        self.counter = itertools.count(1)

    def divisor(self):
        return next(self.counter)


class InAGenerator(InAnIterator):
    def __init__(self, params):
        super().__init__(params)
        self.counter = (number for number in itertools.count(1))


class InAClosure(Hiding):
    def __init__(self, params):
        super().__init__(params)
        calls = []
        self.divisor = lambda: calls.append(0) or len(calls)


class OnAGlobalModel(optim.SGD):
    @torch.no_grad()
    def step(self):
        for weight in LIVE["model"].parameters():
            weight.mul_(0.9).sub_(weight.grad, alpha=0.1)


def start(kind):
    global UPDATES
    torch.manual_seed(0)
    UPDATES = InTheClass.updates = 0
    model = LIVE["model"] = mlp()
    return model, kind(model.parameters())


@pytest.mark.parametrize("kind", [InAGlobal, InTheClass, InAnIterator, InAGenerator, InAClosure, OnAGlobalModel])
def test_hidden_state_is_warned_of_once_and_early_and_the_check_leaves_it_alone(store, kind):
    expected = train_mlp(*start(kind), range(1, 13))
    with record(store, "run", *(pair := start(kind)), snapshot_every=5):
        with pytest.warns(
            UserWarning, match=f"cannot be restored.*{kind.__name__} probably depends.*snapshot_every=1"
        ) as seen:
            states = train_mlp(*pair, [1, 2])
        states |= train_mlp(*pair, range(3, 13))
    assert len(seen) == 1
    assert_equal_bits(states, expected)
    train_mlp(*(fresh := start(kind)), [1])
    with pytest.raises(ReplayError, match=r"data is intact.*the snapshot at step 5|step 6 fails in a replay"):
        restore(store, "run@8", *fresh)
    with record(store, "each", *(fresh := start(kind)), snapshot_every=1):
        train_mlp(*fresh, range(1, 5))
    assert_equal_bits(weights_at(store, "each@3"), expected[3])


def test_an_update_that_reads_a_variable_of_the_loop_is_warned_of(store):
    class Reading(Hiding):
        def divisor(self):
            return step

    model, optimizer = start(Reading)
    with pytest.warns(UserWarning, match="step 2 cannot be restored"), record(store, "run", model, optimizer):
        for step in (1, 2):
            train_mlp(model, optimizer, [step])


def test_an_update_that_changes_a_weight_outside_its_groups_is_warned_of(store):
    class Averaging(optim.SGD):
        def step(self):
            super().step()
            self.model[2].weight.data.lerp_(self.model[0].weight.data, 0.1)

    model = mlp()
    (optimizer := Averaging(model[0].parameters())).model = model
    with pytest.warns(UserWarning, match="changes '2.weight', which is not"), record(store, "run", model, optimizer):
        train_mlp(model, optimizer, [1])


def test_an_update_that_communicates_is_warned_of_and_not_repeated(store, tmp_path, monkeypatch):
    class Reducing(optim.SGD):
        def step(self):
            torch.distributed.all_reduce(self.param_groups[0]["params"][0].grad)
            super().step()

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/rendezvous", rank=0, world_size=1)
    try:
        with (
            pytest.warns(UserWarning, match="with other ranks, in c10d"),
            record(store, "run", *(pair := start(Reducing))),
        ):
            train_mlp(*pair, [1])
    finally:
        torch.distributed.destroy_process_group()


@pytest.fixture
def replays(monkeypatch):
    """For each replayed update, the names of its weights."""
    seen, replay = [], TorchRules.replay
    monkeypatch.setattr(TorchRules, "replay", lambda *given: seen.append(list(given[2]["weights"])) or replay(*given))
    return seen


def test_the_checks_come_at_the_start_after_a_change_of_groups_and_after_each_snapshot(store, replays):
    model, checked, hook_calls = mlp(), [], []
    optimizer = optim.Adam(model[0].parameters())
    with (
        record(store, "run", model, optimizer, snapshot_every=12),
        register_optimizer_step_pre_hook(lambda *_: hook_calls.append(0)),
    ):
        for step in range(1, 31):
            if step == 19:
                optimizer.add_param_group({"params": model[2].parameters()})
            train_mlp(model, optimizer, [step])
            checked += [step] * (len(replays) - len(checked))
    assert (checked, len(hook_calls)) == ([1, 2, 3, 4, 8, 13, 17, 19, 20, 21, 22, 25, 27], 30)


@pytest.mark.parametrize("options", [{"check_bytes": 0}, {"codec": "fingerprint"}, {"snapshot_every": 1}], ids=str)
def test_there_is_no_check_if_it_is_off_or_no_restore_would_replay(store, replays, options):
    with record(store, "run", *(pair := start(InAGlobal)), **options):
        train_mlp(*pair, range(1, 4))
    assert not replays


def test_the_checks_take_turns_over_the_weights_within_check_bytes(store, replays):
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(8)))
    with record(store, "run", model, optimizer := optim.Adam(model.parameters()), check_bytes=4 * 4 * 64 * 64 * 4 + 99):
        train_mlp(model, optimizer, range(1, 5))
    assert (list(map(len, replays)), len({name for each in replays for name in each})) == ([4, 4, 4, 4], 8)


def test_the_memory_of_a_check_does_not_grow_with_the_model(store):
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(24)))
    optimizer, peaks = optim.Adam(model.parameters()), []
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    for check_bytes in (0, 5 << 20):
        with record(store, f"run{check_bytes}", model, optimizer, check_bytes=check_bytes):
            tracemalloc.start()  # NumPy allocates every copy, and reports it
            optimizer.step()
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert 2 << 20 < peaks[1] - peaks[0] < 6 << 20


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, MemoryError, None])
def test_a_check_that_runs_out_of_memory_is_not_taken_for_a_wrong_replay(store, monkeypatch, error):
    def fail(*_):
        raise error or torch.empty(1 << 60, dtype=torch.uint8)

    with monkeypatch.context() as patch, record(store, "run", *(pair := start(optim.Adam))):
        patch.setattr(TorchRules, "_placed_weights", fail)
        with pytest.warns(UserWarning, match="has not checked that step 1 .* memory ran out"):
            states = train_mlp(*pair, range(1, 5))
    assert_equal_bits(weights_at(store, "run@4"), states[4])


def test_a_coupled_optimizer_that_does_not_fit_is_said_to_be_unproven(store):
    class Normalized(optim.SGD):
        def step(self):
            nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1e-3)
            super().step()

    with (
        record(store, "run", *(pair := start(Normalized)), check_bytes=70_000),
        pytest.warns(UserWarning, match="step 2 may not be restorable.*check_bytes=70000"),
    ):
        states = train_mlp(*pair, range(1, 5))
    assert_equal_bits(weights_at(store, "run@4", optimizer=Normalized), states[4])


@pytest.mark.parametrize("how", ["data", "replace"])
def test_any_outside_change_to_the_optimizers_state_is_recorded(store, how):
    model, optimizer = start(optim.Adam)
    with record(store, "run", model, optimizer):
        train_mlp(model, optimizer, [1, 2])
        state = optimizer.state[model[0].bias]
        state["exp_avg"].data.zero_() if how == "data" else state.update(exp_avg=state["exp_avg"] * 2)
        states = train_mlp(model, optimizer, [3, 4])
    assert_equal_bits(weights_at(store, "run"), states[4])
    assert audit(store, "run").message.startswith(
        "step 3 does not follow: the optimizer state for '0.bias' was changed"
    )


def test_a_restore_checks_the_optimizers_state_although_the_weights_are_right(store):
    class Forgetful(optim.SGD):
        def step(self):
            super().step()
            self.state[self.param_groups[0]["params"][1]]["momentum_buffer"].zero_()

    with record(store, "run", *(pair := start(lambda params: optim.SGD(params, momentum=0.9))), snapshot_every=3):
        train_mlp(*pair, range(1, 5))
    with pytest.raises(ReplayError, match=r"a different optimizer state for '0\.bias'"):
        weights_at(store, "run@1", optimizer=Forgetful)
    assert (audit(store, "run", optimizer=Forgetful).step, issubclass(ReplayError, gradstore.CorruptError)) == (1, True)
    forge(store, 3, lambda _, kept: kept["snapshot"]["optimizer"]["0.bias"]["momentum_buffer"].fill(1))
    assert not restore(store, "forged@3", pair[0], approximate=True).exact


class Locked(nn.Linear):
    """Its extra state holds something that no store can."""

    def __init__(self):
        super().__init__(64, 64)
        self.lock, self.calls = threading.Lock(), 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)

    def get_extra_state(self):
        return {"lock": self.lock, "calls": self.calls}

    def set_extra_state(self, state):
        self.lock, self.calls = state["lock"], state["calls"]


def test_a_value_that_cannot_be_stored_is_warned_of_and_left_as_it_is(store):
    model = Locked()
    with pytest.warns(UserWarning, match="'_extra_state' holds a lock, which cannot be stored"):
        recorder = record(store, "run", model, optimizer := optim.SGD(model.parameters()))
    with recorder:
        train_mlp(model, optimizer, [1, 2])
        with pytest.warns(UserWarning, match="the logged value 'bad' is left out"):
            recorder.log(bad=object(), matrix=torch.eye(2))
    lock = (fresh := Locked()).lock
    restore(store, "run", fresh)
    assert (fresh.calls, fresh.lock, store.info("run").meta) == (2, lock, {"matrix": [[1, 0], [0, 1]]})


def test_a_step_that_cannot_be_described_is_lost_alone(store):
    model, optimizer = start(optim.Adam)
    with warnings.catch_warnings(record=True) as seen, record(store, "run", model, optimizer):
        warnings.simplefilter("always")
        train_mlp(model, optimizer, [1])
        with model.register_state_dict_pre_hook(lambda *_: 1 / 0):
            optimizer.step(), optimizer.step()
        states = train_mlp(model, optimizer, [4, 5])
    assert [str(each.message)[:41] for each in seen] == ["step 2 is not recorded: ZeroDivisionError"]
    assert [version.step for version in store.log("run")] == [5, 4, 1, 0]
    assert_equal_bits(weights_at(store, "run@5"), states[5])
