"""Replay an update with the real optimizer, on bare tensors."""

import copy
import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from gradstore.errors import InvalidInputError, NoPayloadError
from gradstore.recording.run import Rules, State, Update
from gradstore.torch.live import inner_optimizer, members, placed, placed_state

OptimizerLike = Optimizer | Callable[..., Optimizer] | None

# The only classes that a name in a store can lead to.
_KNOWN: dict[str, type[Optimizer]] = {
    f"torch.optim.{name}": kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, Optimizer) and kind is not Optimizer
}
_NOT_ELEMENTWISE = ("Adafactor", "LBFGS", "Muon")


def class_name(optimizer: Optimizer) -> str:
    kind = type(optimizer)
    return (
        name if _KNOWN.get(name := f"torch.optim.{kind.__name__}") is kind else f"{kind.__module__}.{kind.__qualname__}"
    )


class TorchRules(Rules):
    framework = "torch"

    def __init__(self, optimizer: OptimizerLike) -> None:
        self._given = optimizer
        self.is_compiled = False
        """Whether `torch.compile` has the step in hand, which then rounds otherwise. A replay never does."""
        self._built: tuple[object, Optimizer] | None = None

    @staticmethod
    def same_class(one: str, other: str) -> bool:
        """A class keeps its name, but not its module, when a script becomes a package."""
        return one.rpartition(".")[2] == other.rpartition(".")[2]

    def machine(self) -> dict[str, Any]:
        gpu = torch.cuda.get_device_name() if torch.cuda.is_initialized() else None
        return {
            "torch": str(torch.__version__),
            "instruction set": torch.backends.cpu.get_cpu_capability(),
            "GPU": gpu,
            "the step": "compiled" if self.is_compiled else "eager",
        }

    def update_in(self, environment: Mapping[str, Any]) -> Update:
        if environment["framework"] != "torch":
            raise InvalidInputError(f"this run was recorded with {environment['framework']}, not with PyTorch")
        return partial(self._step, environment)

    @contextmanager
    def applying(self, environment: Mapping[str, Any]) -> Iterator[None]:
        """Sums, and 16-bit updates, round by the number of threads."""
        before = torch.get_num_threads()
        torch.set_num_threads(min(max(environment.get("threads", before), 1), 1024))
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def _step(self, environment: Mapping[str, Any], state: State, gradients: dict[str, Any], settings: Any) -> State:
        if not settings["called"]:
            return state
        if environment.get("shards") and (kind := environment["optimizer"].rpartition(".")[2]) in _NOT_ELEMENTWISE:
            raise NoPayloadError(f"{kind} updates a shard from the other ranks' shards too")
        weights, moments = state["weights"], state["optimizer"]
        names = [name for group in settings["groups"] for name in members(group)]
        for name in names:
            weights[name] = _laid_out(weights[name], *environment["layouts"].get(name, ("cpu", None)))
        groups = [group | {"params": [weights[name] for name in members(group)]} for group in settings["groups"]]
        optimizer = self._optimizer(environment, groups)
        for group, named in zip(groups, settings["groups"], strict=True):
            for name in set(members(named)) & set(moments):
                optimizer.state[weights[name]] = placed_state(moments[name], weights[name], group)
        for key in ("grad_scale", "found_inf"):
            value = settings.get(key)
            setattr(optimizer, key, None if value is None else value.to(weights[names[0]].device))

        def set_gradients(given: Mapping[str, torch.Tensor]) -> None:
            for name in names:
                weights[name].grad = placed(given[name], weights[name]) if name in given else None

        calls = list(settings.get("closure", ()))

        def closure() -> Any:
            call = calls.pop(0)
            if "gradients" in call:
                set_gradients(call["gradients"])
            return call["loss"]

        set_gradients(gradients)
        optimizer.step(closure) if calls else optimizer.step()
        set_gradients({})
        return state | {
            "optimizer": moments | {name: found for name in names if (found := optimizer.state.get(weights[name]))}
        }

    def _optimizer(self, environment: Mapping[str, Any], groups: list[dict[str, Any]]) -> Optimizer:
        """One for these parameters, with these settings."""
        key = [[id(each) for each in group["params"]] for group in groups]
        if not self._built or self._built[0] != key:
            self._built = key, self._build(environment, [dict(group) for group in groups])
            self._built[1].state.clear()
        for own, group in zip(self._built[1].param_groups, groups, strict=True):
            own.update(group)
        return self._built[1]

    def _build(self, environment: Mapping[str, Any], groups: list[dict[str, Any]]) -> Optimizer:
        make, recorded = self._given, environment["optimizer"]
        if make is not None and not callable(make):
            model = inner_optimizer(make)
            if not self.same_class(class_name(model), recorded):
                raise InvalidInputError(f"the run was recorded with {recorded}, not with {class_name(model)}")
            if class_name(model) not in _KNOWN:
                return _twin(model, groups)
            make = type(model)
        if not (make := make or _KNOWN.get(recorded)):
            raise InvalidInputError(f"the run was recorded with {recorded}; pass that class, in Python, as optimizer=")
        accepted = inspect.signature(make).parameters
        return make(groups, **{key: value for key, value in environment["defaults"].items() if key in accepted})


def _twin(model: Optimizer, groups: list[dict[str, Any]]) -> Optimizer:
    """An optimizer like the user's own, whose constructor is unknown, without its hooks and parameters."""
    twin = object.__new__(type(model))
    for key, value in vars(model).items():
        if key != "step":
            setattr(
                twin,
                key,
                OrderedDict() if key.endswith("_hooks") else copy.copy(value) if type(value) is dict else value,
            )
    templates = model.param_groups + [model.defaults] * len(groups)
    twin.param_groups, twin.state = (
        [own | group for own, group in zip(templates, groups, strict=False)],
        defaultdict(dict),
    )
    return twin


def layout_of(weight: torch.Tensor) -> tuple[str, tuple[int, ...] | None]:
    """Its device and, unless it is contiguous, its axes from the outermost to the innermost."""
    order = (
        None if weight.is_contiguous() else tuple(sorted(range(weight.ndim), key=lambda axis: -weight.stride()[axis]))
    )
    return weight.device.type, order


def _laid_out(weight: torch.Tensor, device: str, order: tuple[int, ...] | None) -> torch.Tensor:
    if device.startswith("cuda") and torch.cuda.is_available() and not weight.is_cuda:
        weight = weight.cuda()
    if order and weight.is_contiguous():
        weight = torch.empty_permuted(weight.shape, order, dtype=weight.dtype, device=weight.device).copy_(weight)
    return weight
