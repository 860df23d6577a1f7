"""The state around the optimizer: tensor subclasses, adapters, averages, extra state, switches and gradients."""

import copy
import dataclasses
import enum
from collections import Counter, deque
from contextlib import contextmanager, nullcontext

import bitsandbytes
import numpy as np
import peft
import pytest
import torch
from torch import nn, optim
from torch.testing._internal.two_tensor import TwoTensor
from torchao.prototype.quantized_training import int8_weight_only_quantized_training
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from gradstore import InvalidInputError, NoPayloadError
from gradstore.torch import audit, record, restore, switches, weights_at
from tests.helpers import python
from tests.torch.loops import assert_equal_bits, assert_exact_run, mlp, model_state, network, plain_step, train_mlp

pytestmark = pytest.mark.usefixtures("no_warnings", "uncompiled")


def trained(model):
    return [each for each in model.parameters() if each.requires_grad]


class Tagged(nn.Parameter):
    """A subclass without operators of its own."""


class Halves(torch.Tensor):
    """Has both data and operators of its own."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, _types, arguments=(), options=None):
        with torch._C._DisableTorchDispatch():
            result = function(*arguments, **options or {})
            return torch.Tensor._make_subclass(cls, result) if function is torch.ops.aten.detach.default else result


def with_subclass(kind):
    model = mlp()
    match kind:
        case "frozen int8":
            quantize_(model[0], Int8WeightOnlyConfig())
        case "trained int8":  # its update rounds stochastically
            quantize_(model, int8_weight_only_quantized_training())
        case "frozen 4-bit":
            model[0] = bitsandbytes.nn.Linear4bit(64, 64, compute_dtype=torch.float32, compress_statistics=False)
            model.to("cpu").insert(0, nn.Linear(64, 64))
        case "parameter":
            model[0].weight = Tagged(model[0].weight.data)
        case "own data":
            model[0].weight = nn.Parameter(torch.Tensor._make_subclass(Halves, model[0].weight.data))
    return model, optim.Adam(trained(model), 0.01)


@pytest.mark.parametrize("kind", ["frozen int8", "trained int8", "frozen 4-bit", "parameter", "own data"])
def test_a_tensor_subclass(store, kind):
    assert_exact_run(store, lambda: with_subclass(kind))


def test_a_subclass_whose_gradients_and_state_are_subclasses_too(store):
    def make(wrap=lambda each: TwoTensor(each, each * 2)):
        model = nn.ParameterDict({"w": nn.Parameter(wrap(torch.randn(4, 4)))})
        return model, optim.Adam(model.parameters())

    model, optimizer = make()
    with record(store, "run", model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            model["w"].square().sum().backward()
            optimizer.step()
    restore(store, "run", *(fresh := make()))
    assert_equal_bits(model_state(fresh[0]), model_state(model))
    assert torch.equal(fresh[1].state[fresh[0]["w"]]["exp_avg"].b, optimizer.state[model["w"]]["exp_avg"].b)
    assert torch.equal(weights_at(store, "run")["w"].b, model["w"].b)
    with pytest.raises(InvalidInputError, match=r"'w' is torch\.float32\[4, 4\] in the model, but a TwoTensor of"):
        restore(store, "run", *make(lambda each: each))
    script = "import sys, gradstore.torch\ntry: gradstore.torch.weights_at(gradstore.open(sys.argv[1]), 'run')\n"
    assert "TwoTensor, and that class is not imported" in python(
        script + "except ValueError as e: print(e)", store.path
    )


def lora():
    model = peft.get_peft_model(mlp(), peft.LoraConfig(r=4, target_modules=["0", "2"]))
    return model, optim.AdamW(model.parameters(), 0.01)


def test_names_that_cover_the_trained_weights_lose_nothing(store):
    assert_exact_run(store, lora, {"names": "*lora*"})
    for step in (0, 7):
        adapter = weights_at(store, f"run@{step}", trained=True)
        assert sorted(adapter) == sorted(store.get("run@7")) == sorted(weights_at(store, "run@7", names="*lora*"))


def test_an_edit_to_a_weight_that_names_leaves_out_is_kept_also_across_a_resume(store):
    model, optimizer = lora()
    states = {}
    for steps in ([1, 2, 3], [4, 5]):
        with record(store, "run", model, optimizer, names="*lora*"):
            states |= train_mlp(model, optimizer, steps, after=lambda: next(model.parameters()).data.mul_(0.9))
    for step, state in states.items():
        assert_equal_bits(weights_at(store, f"run@{step}"), state)
    restore(store, "run", *(fresh := lora()), extra={})
    assert_equal_bits(model_state(fresh[0]), model_state(model))
    assert audit(store, "run", allow_edits=True).edited == (2, 3, 4, 5)


def test_unfreezing_a_weight_that_names_leaves_out_is_warned_of(store):
    model, optimizer = lora()
    with record(store, "run", model, optimizer, names="*lora*"):
        train_mlp(model, optimizer, [1, 2])
        model.requires_grad_(True)
        with pytest.warns(UserWarning, match="is trained from step 3 on, but names= leaves it out"):
            train_mlp(model, optimizer, [3, 4])
    assert restore(store, "run@2", model).exact
    with pytest.raises(NoPayloadError, match="step 3 holds only some of its gradients"):
        restore(store, "run@4", model)


class Average:
    """Neither a module, nor does it have a method with one of the usual names."""

    def __init__(self, model):
        self.shadow = copy.deepcopy(model.state_dict())

    def state_dict(self):
        return self.shadow

    def load_state_dict(self, state):
        self.shadow = state


@pytest.mark.parametrize("kind", [copy.deepcopy, Average])
def test_an_average_that_is_a_plain_copy_is_not_a_step_behind(store, kind):
    model = mlp()
    average, optimizer, seen = kind(model), optim.SGD(model.parameters(), 0.1), []

    def follow():
        for name, each in average.state_dict().items():
            each.lerp_(model.state_dict()[name], 0.1)
        seen.append(model_state(average))

    with record(store, "run", model, optimizer, snapshot_every=3, extra=[average]):
        train_mlp(model, optimizer, range(1, 6), after=follow)
    restore(store, "run@3", model, optimizer, extra=[fresh := kind(mlp())])
    assert_equal_bits(model_state(fresh), seen[2])


def test_a_teacher_is_neither_behind_in_its_weights_nor_ahead_in_its_statistics(store):
    model, teacher, seen = network(), network(), []
    with record(store, "run", model, optimizer := optim.SGD(model.parameters()), snapshot_every=2, extra=[teacher]):
        for _ in range(3):
            teacher(torch.randn(16, 8))
            plain_step(model, optimizer)
            teacher[0].weight.data.lerp_(model[0].weight.data, 0.1)
            seen.append(model_state(copy.deepcopy(teacher)))
    restore(store, "run@2", model, optimizer, extra=[teacher])
    assert_equal_bits(model_state(teacher), seen[1])
    assert not teacher._forward_pre_hooks


Phase = enum.Enum("Phase", ["WARM", "HOT"])


@dataclasses.dataclass(frozen=True)
class Cursor:
    shard: int


class Sampler:
    state = None

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, state):
        self.state = state["state"]


@pytest.mark.parametrize(
    "value",
    [
        np.arange(6.0).reshape(2, 3).T,
        np.float32(0.1),
        np.array(3),
        np.zeros((0, 2), bool),
        np.array(["a", "bc"]),
        [np.int64(3), torch.ones(2)],
        np.random.RandomState(0).get_state(),
        {(1, 2): {3}, 0.5: frozenset("a")},
        deque([1.5], 4),
        Counter("aab"),
        (Phase.HOT, Cursor(3), torch.bfloat16, torch.Size([2]), range(3)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_extra_gets_its_values_back_in_their_own_types(store, value):
    model, (sampler := Sampler()).state = mlp(), value
    record(store, "run", model, optim.SGD(model.parameters()), extra=[sampler]).close()
    restore(store, "run", model, extra=[fresh := Sampler()])
    assert repr(fresh.state) == repr(value)


class Growing(nn.Linear):
    def __init__(self):
        super().__init__(64, 64)
        self.seen = torch.zeros(0)
        self.register_buffer("cache", torch.zeros(0))
        self.register_buffer("late", None)

    def forward(self, x):
        self.seen, self.cache, self.late = torch.cat([self.seen, x[0, :2]]), torch.cat([self.cache, x[1, :1]]), x[2]
        return super().forward(x) * self.seen.mean() * self.cache.mean()

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


def test_extra_state_and_buffers_may_change_their_size(store):
    assert_exact_run(store, lambda: (model := Growing(), optim.Adam(model.parameters())))


def test_a_lazy_model_may_be_recorded_and_restored_before_its_first_forward_pass(store):
    model = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d())
    with record(store, "run", model, optimizer := optim.Adam(model.parameters())):
        states = train_mlp(model, optimizer, range(1, 5))
    fresh = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d())
    restore(store, "run@2", fresh, optimizer := optim.Adam(fresh.parameters()))
    assert_equal_bits(train_mlp(fresh, optimizer, [3, 4])[4], states[4])


def test_a_model_on_the_meta_device_gets_its_weights_and_keeps_its_ties_and_optimizer(store):
    def make():
        model = nn.Sequential(*mlp(), nn.BatchNorm1d(64))
        model[2].weight = model[0].weight
        return model, optim.Adam(model.parameters())

    with record(store, "run", *(pair := make())):
        states = train_mlp(*pair, range(1, 6))
    with torch.device("meta"):
        empty, refused = make(), make()
        refused[0].register_buffer("angles", torch.ones(2), persistent=False)
    with pytest.raises(InvalidInputError, match="the model is on the meta device"):
        record(store, "other", *empty)
    with pytest.raises(InvalidInputError, match="'angles' is on the meta device"):
        restore(store, "run@3", *refused)
    restore(store, "run@3", *empty)
    assert_equal_bits(train_mlp(*empty, [4, 5])[5], states[5])


@contextmanager
def switched(name):
    undo = {
        "denormals": (torch.set_flush_denormal, True, False),
        "matmul precision": (torch.set_float32_matmul_precision, "medium", "highest"),
        "default dtype": (torch.set_default_dtype, torch.float64, torch.float32),
    }
    if name == "autocast":
        with torch.autocast("cpu", torch.bfloat16):
            yield
        return
    setter, on, off = undo[name]
    setter(on)
    try:
        yield
    finally:
        setter(off)


@pytest.mark.parametrize("recorded_with", [True, False])
@pytest.mark.parametrize("name", ["denormals", "matmul precision", "default dtype", "autocast"])
def test_a_switch_is_set_for_the_replay_and_put_back(store, name, recorded_with):
    """The matrix is large enough for OpenMP's workers, and the squares of its gradient are denormal."""
    model = nn.Linear(300, 300)
    optimizers = [optim.Adam([model.weight]), optim.Adafactor([model.weight]), optim.Adam([model.bias])]
    optimizers.append(Whitening([model.weight]))
    gradients = [[torch.randn_like(each) * 1e-19 for each in model.parameters()] for _ in range(3)]
    with switched(name) if recorded_with else nullcontext(), record(store, "run", model, optimizers):
        for model.weight.grad, model.bias.grad in gradients:
            for optimizer in optimizers:
                optimizer.step()
    with nullcontext() if recorded_with else switched(name):
        before = switches.read(), switches.read_flushing(True)
        assert_equal_bits(weights_at(store, "run", optimizer=Whitening), model.state_dict())
        assert (switches.read(), switches.read_flushing(True)) == before


class Whitening(optim.SGD):
    @torch.no_grad()
    def step(self):
        [weight] = self.param_groups[0]["params"]
        values = weight.detach()  # autocast would cache its cast of a parameter
        weight.sub_(values @ values.T @ values, alpha=0.01)


class OnMainGrad(optim.SGD):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.copy_(self.state[weight].setdefault("master", weight.float()).sub_(weight.main_grad))


@pytest.mark.parametrize("spelling", ["attribute", "by weight", "by name"])
def test_gradients_that_the_loop_keeps_elsewhere(store, spelling):
    model = mlp().to(torch.bfloat16)

    def accumulate(weight):
        weight.main_grad, weight.grad = weight.grad.float() * 1.001, None

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(accumulate)
    gradients = {
        "attribute": "main_grad",
        "by weight": lambda weight: weight.main_grad,
        "by name": lambda: {name: each.main_grad for name, each in model.named_parameters()},
    }[spelling]
    with record(store, "run", model, optimizer := OnMainGrad(model.parameters()), gradients=gradients):
        states = train_mlp(model, optimizer, range(1, 5))
    assert_equal_bits(store.get("run")["0.weight"], model[0].weight.main_grad)
    assert_equal_bits(weights_at(store, "run@3", optimizer=OnMainGrad), states[3])

    def recompute(model, step):
        torch.manual_seed(step)
        model(torch.randn(8, 64).bfloat16()).square().mean().backward()

    assert audit(store, "run", optimizer=OnMainGrad, model=model, recompute=recompute).recomputed == 4
