"""Replay an update with the real optimizer, on bare tensors."""

import copy
import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch.optim import Optimizer

from gradstore.errors import InvalidInputError, LimitError, NoPayloadError
from gradstore.recording.run import Rules, State, Update
from gradstore.torch.device import measuring, placement, switches
from gradstore.torch.device.placement import GroupPlacement, Layout
from gradstore.torch.live import inner_optimizer, members

OptimizerLike = Optimizer | Callable[..., Optimizer] | None

# The only classes that a name in a store can lead to.
_KNOWN: dict[str, type[Optimizer]] = {
    f"torch.optim.{name}": kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, Optimizer) and kind is not Optimizer
}
_NOT_ELEMENTWISE = ("Adafactor", "LBFGS", "Muon")
_DETERMINISTIC = "torch.use_deterministic_algorithms(True)"


def class_name(optimizer: Optimizer) -> str:
    kind = type(optimizer)
    return (
        name if _KNOWN.get(name := f"torch.optim.{kind.__name__}") is kind else f"{kind.__module__}.{kind.__qualname__}"
    )


class TorchRules(Rules):
    framework = "torch"
    measure = staticmethod(measuring.measure)

    def __init__(self, optimizer: OptimizerLike, live_devices: Mapping[str, torch.device] | None = None) -> None:
        """`live_devices` says where the caller's own model has each weight. A replay prefers those devices."""
        self._given, self._live_devices = optimizer, live_devices or {}
        self.devices: set[torch.device] = set()
        """Where the weights of the last update lay, whether it was recorded or replayed."""
        self._had_sparse_gradients = False
        self.is_compiled = False
        """Whether `torch.compile` has the step in hand, which then rounds otherwise. A replay never does."""
        self._built: tuple[object, Optimizer] | None = None

    @staticmethod
    def same_class(one: str, other: str) -> bool:
        """A class keeps its name, but not its module, when a script becomes a package."""
        return one.rpartition(".")[2] == other.rpartition(".")[2]

    def machine(self) -> dict[str, Any]:
        return {
            "torch": str(torch.__version__),
            "instruction set": torch.backends.cpu.get_cpu_capability(),
            "GPU": placement.device_names(self.devices),
            "the step": "compiled" if self.is_compiled else "eager",
        }

    def update_in(self, environment: Mapping[str, Any]) -> Update:
        if environment["framework"] != "torch":
            raise InvalidInputError(f"this run was recorded with {environment['framework']}, not with PyTorch")
        return partial(self._step, environment)

    @contextmanager
    def applying(self, environment: Mapping[str, Any]) -> Iterator[None]:
        """Sums, and 16-bit updates, round by the number of threads; matrix products on a GPU by its switches."""
        before = torch.get_num_threads()
        torch.set_num_threads(min(max(environment.get("threads", before), 1), 1024))
        try:
            with switches.set_to(environment.get("switches", {})):
                yield
        except torch.OutOfMemoryError as error:
            self._built = None
            raise LimitError(
                "the GPU ran out of memory: a replay needs room there for its own weights, gradients and optimizer "
                "state. Restore before you move the model to the GPU, or restore a snapshot, which needs no replay"
            ) from error
        finally:
            torch.set_num_threads(before)

    def nondeterminism(self, environment: Mapping[str, Any], in_backward: bool) -> list[str]:
        if not environment["machine"].get("GPU") or environment.get("switches", {}).get(switches.DETERMINISTIC) == 2:
            return []
        what = "a backward pass" if in_backward else "an update from sparse gradients"
        cause = f"on a GPU {what} repeats its bits only under {_DETERMINISTIC}, and the run was recorded without that"
        return [cause] if in_backward or self._had_sparse_gradients else []

    def finish_replay(self, state: State) -> State:
        self._built = None
        return placement.on_host(state) if self.devices - {placement.CPU} else state

    def _step(self, environment: Mapping[str, Any], state: State, gradients: dict[str, Any], settings: Any) -> State:
        if not settings["called"]:
            return state
        if environment.get("shards") and (kind := environment["optimizer"].rpartition(".")[2]) in _NOT_ELEMENTWISE:
            raise NoPayloadError(f"{kind} updates a shard from the other ranks' shards too")
        weights, moments = state["weights"], state["optimizer"]
        names = [name for group in settings["groups"] for name in members(group)]
        self._lay_out(weights, names, environment["layouts"])
        self._had_sparse_gradients |= any(each.is_sparse for each in gradients.values())
        placements = [GroupPlacement.recorded(environment, *numbered) for numbered in enumerate(settings["groups"])]
        pairs = list(zip(placements, settings["groups"], strict=True))
        groups = [where.settings(group, [weights[name] for name in members(group)]) for where, group in pairs]
        optimizer = self._optimizer(environment, groups)
        for where, group in pairs:
            for name in set(members(group)) & set(moments):
                optimizer.state[weights[name]] = where.state(moments[name], weights[name])
        for key in ("grad_scale", "found_inf"):
            value = settings.get(key)
            setattr(optimizer, key, None if value is None else value.to(weights[names[0]].device))

        def set_gradients(given: Mapping[str, torch.Tensor]) -> None:
            for name in names:
                weights[name].grad = placement.placed(given[name], weights[name]) if name in given else None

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

    def _lay_out(self, weights: dict[str, Any], trained: list[str], layouts: Mapping[str, Layout]) -> None:
        """Move the trained weights to where the recorded update found them."""
        choose_device = cache(placement.replay_device)
        for name in trained:
            recorded, order = layouts.get(name, placement.PLAIN)
            weights[name] = placement.laid_out(
                weights[name], choose_device(recorded, self._live_devices.get(name)), order
            )
        self.devices = {weights[name].device for name in trained}

    def _optimizer(self, environment: Mapping[str, Any], groups: list[dict[str, Any]]) -> Optimizer:
        """One for these parameters, with these settings."""
        key = [[id(each) for each in group["params"]] for group in groups]
        if not self._built or self._built[0] != key:
            self._built = None  # first, or a device would hold the weights of both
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
