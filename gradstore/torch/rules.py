"""Replay an update by running the real optimizer on bare tensors, without the model."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch.optim import Optimizer

from gradstore.errors import InvalidInputError, LimitError, NoPayloadError
from gradstore.recording.run import Rules, State, Update
from gradstore.torch import compat
from gradstore.torch.device import measuring, placement, switches
from gradstore.torch.device.placement import GroupPlacement, Layout
from gradstore.torch.live import inner_optimizer, parameter_names

OptimizerLike = Optimizer | Callable[..., Optimizer] | None

# A class name that is read from a store is looked up only here, and never imported.
_BUILT_IN: dict[str, type[Optimizer]] = {
    f"torch.optim.{name}": kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, Optimizer) and kind is not Optimizer
}
_NOT_ELEMENTWISE = ("Adafactor", "LBFGS", "Muon")
_DETERMINISTIC = "torch.use_deterministic_algorithms(True)"


def class_name(optimizer: Optimizer) -> str:
    kind, public_name = type(optimizer), f"torch.optim.{type(optimizer).__name__}"
    return public_name if _BUILT_IN.get(public_name) is kind else f"{kind.__module__}.{kind.__qualname__}"


def has_class_name(optimizer: Optimizer, recorded: str) -> bool:
    """The module is ignored, because it changes when a script becomes a package."""
    return class_name(optimizer).rpartition(".")[2] == recorded.rpartition(".")[2]


class TorchRules(Rules):
    framework = "torch"
    measure = staticmethod(measuring.measure)

    def __init__(self, optimizer: OptimizerLike, live_devices: Mapping[str, torch.device] | None = None) -> None:
        """`live_devices` has the device of each weight in the caller's model. A replay prefers those devices."""
        self._given, self._live_devices = optimizer, live_devices or {}
        self.devices: set[torch.device] = set()
        """The devices of the weights in the last update, or in the last backward pass that an audit recomputed."""
        self.is_compiled = False
        """Whether the recorded step runs under `torch.compile`, which rounds differently. A replay is always eager."""
        self._had_sparse_gradients = False
        self._cached: tuple[object, Optimizer] | None = None

    def machine(self) -> dict[str, Any]:
        return {
            "torch": str(torch.__version__),
            "instruction set": torch.backends.cpu.get_cpu_capability(),
            "GPU": placement.device_names(self.devices),
            "the step": "compiled" if self.is_compiled else "eager",
        }

    def update_for(self, environment: Mapping[str, Any]) -> Update:
        if environment["framework"] != "torch":
            raise InvalidInputError(f"this run was recorded with {environment['framework']}, not with PyTorch")
        return partial(self._step, environment)

    @contextmanager
    def reproducing(self, environment: Mapping[str, Any]) -> Iterator[None]:
        """The thread count affects how sums and 16-bit updates round, and the switches affect GPU matrix products."""
        before = torch.get_num_threads()
        torch.set_num_threads(min(max(environment.get("threads", before), 1), 1024))
        try:
            with switches.set_to(environment.get("switches", {})):
                yield
        except torch.OutOfMemoryError as error:
            self._cached = None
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
        cause = f"on a GPU {what} is reproducible only under {_DETERMINISTIC}, and the run was recorded without that"
        return [cause] if in_backward or self._had_sparse_gradients else []

    def finish_replay(self, state: State) -> State:
        self._cached = None
        return placement.on_host(state) if self.devices - {placement.CPU} else state

    def _step(self, environment: Mapping[str, Any], state: State, gradients: dict[str, Any], settings: Any) -> State:
        if not settings["called"]:
            return state
        if environment.get("shards") and (kind := environment["optimizer"].rpartition(".")[2]) in _NOT_ELEMENTWISE:
            raise NoPayloadError(f"{kind} updates a shard from the other ranks' shards too")
        weights, names = state["weights"], parameter_names(*settings["groups"])
        self._move_weights(weights, names, environment["layouts"])
        self._had_sparse_gradients |= any(each.is_sparse for each in gradients.values())
        optimizer = self._loaded_optimizer(environment, state, settings["groups"])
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
        updated = {name: found for name in names if (found := optimizer.state.get(weights[name]))}
        return state | {"optimizer": state["optimizer"] | updated}

    def _move_weights(self, weights: dict[str, Any], trained: list[str], layouts: Mapping[str, Layout]) -> None:
        """Give the trained weights the kind of device and the memory layout that they had in the recorded update."""
        choose_device = cache(placement.replay_device)
        for name in trained:
            recorded, order = layouts.get(name, placement.PLAIN)
            device = choose_device(recorded, self._live_devices.get(name))
            weights[name] = placement.with_layout(weights[name], device, order)
        self.devices = {weights[name].device for name in trained}

    def _loaded_optimizer(self, environment: Mapping[str, Any], state: State, recorded: list[Any]) -> Optimizer:
        """An optimizer with the recorded groups and the state's tensors. It is reused for the same weights."""
        weights, states = state["weights"], state["optimizer"]
        placed = [(GroupPlacement.recorded(environment, number, each), each) for number, each in enumerate(recorded)]
        groups = [where.settings(group, [weights[name] for name in parameter_names(group)]) for where, group in placed]
        key = [[id(each) for each in group["params"]] for group in groups]
        if not self._cached or self._cached[0] != key:
            self._cached = None  # free the old optimizer first, or the GPU would hold the weights of both
            self._cached = key, self._build_optimizer(environment, [dict(group) for group in groups])
            self._cached[1].state.clear()
        optimizer = self._cached[1]
        for own, group in zip(optimizer.param_groups, groups, strict=True):
            own.update(group)
        for where, group in placed:
            for name in set(parameter_names(group)) & set(states):
                optimizer.state[weights[name]] = where.state(states[name], weights[name])
        return optimizer

    def _build_optimizer(self, environment: Mapping[str, Any], groups: list[dict[str, Any]]) -> Optimizer:
        make, recorded = self._given, environment["optimizer"]
        if make is not None and not callable(make):
            given = inner_optimizer(make)
            if not has_class_name(given, recorded):
                raise InvalidInputError(f"the run was recorded with {recorded}, not with {class_name(given)}")
            if class_name(given) not in _BUILT_IN:
                return _copy_with_groups(given, groups)
            make = type(given)
        if not (make := make or _BUILT_IN.get(recorded)):
            raise InvalidInputError(f"the run was recorded with {recorded}; pass that class, in Python, as optimizer=")
        accepted = inspect.signature(make).parameters
        return make(groups, **{key: value for key, value in environment["defaults"].items() if key in accepted})


def _copy_with_groups(optimizer: Optimizer, groups: list[dict[str, Any]]) -> Optimizer:
    """Copy a user-defined optimizer, since the arguments of its constructor are unknown. The copy has no state."""
    copy = compat.copy_without_hooks(optimizer)
    templates = optimizer.param_groups + [optimizer.defaults] * len(groups)
    copy.param_groups = [template | group for template, group in zip(templates, groups, strict=False)]
    copy.state = defaultdict(dict)
    return copy
