"""Read a live model and optimizer as a training state, and load a recorded state into them."""

import math
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from gradstore.errors import GradStoreError, InvalidInputError
from gradstore.recording.run import State
from gradstore.runs.attachments import STATE_PARTS
from gradstore.runs.ranks import Shard
from gradstore.torch import compat, shards
from gradstore.torch.compat import without_wrapper_prefixes
from gradstore.torch.device.placement import GroupPlacement
from gradstore.values.tree import flatten

OPTIMIZER_ONLY = "optimizer:"
"""The prefix of the name of a parameter that the optimizer has and the model does not."""


def inner_optimizer(optimizer: Any) -> Optimizer:
    """The optimizer that does the work, without the wrappers of Accelerate and Lightning."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise InvalidInputError(f"expected a torch.optim.Optimizer, not a {type(optimizer).__name__}")
    if any(kind.__module__.startswith("torch.distributed.optim.") for kind in type(optimizer).__mro__):
        raise InvalidInputError(
            f"a {type(optimizer).__name__} exchanges weights within its step, which cannot be replayed; "
            "use a plain optimizer, with `fully_shard` to shard its state"
        )
    return optimizer


def _inner_model(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InvalidInputError(f"expected a torch.nn.Module, not a {type(model).__name__}")
    is_parallel = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    inner = model.module if is_parallel else compat.uncompiled(model)
    return model if inner is model else _inner_model(inner)


class LiveModel:
    """A model's and optimizer's tensors by name, as of now. Call `refreshed` once the parameters may have changed.

    For a DTensor, `state` and `gradients` return this rank's shard.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizer | None, sharded: dict[str, torch.Tensor] | None = None
    ) -> None:
        self.model, self.optimizer = _inner_model(model), optimizer and inner_optimizer(optimizer)
        if sharded is None:
            shards.reshard(self.model)
            named = self.model.named_parameters()
            sharded = {without_wrapper_prefixes(name): each for name, each in named if shards.is_dtensor(each)}
        self.sharded = sharded
        """The DTensor weights. They are found only once, since FSDP swaps them out from forward to backward pass."""
        self.weights: dict[str, torch.Tensor] = {
            without_wrapper_prefixes(name): each for name, each in self.model.named_parameters()
        }
        self._names = {id(each): name for name, each in (*self.weights.items(), *sharded.items())}
        self.weights |= sharded
        for number, group in enumerate(self._groups):
            for index, weight in enumerate(group["params"]):
                if id(weight) not in self._names:
                    name = self._names[id(weight)] = f"{OPTIMIZER_ONLY}{number}.{index}"
                    self.weights[name] = weight
        # FSDP's state-dict hook frees the unsharded weights, which would cost another all-gather.
        items = (
            compat.state_dict_without_hooks(self.model) if sharded else self.model.state_dict(keep_vars=True).items()
        )
        self._state_dict = {without_wrapper_prefixes(name): each for name, each in items}
        self.buffers = {name: each for name, each in self._state_dict.items() if id(each) not in self._names}

    def refreshed(self) -> "LiveModel":
        return LiveModel(self.model, self.optimizer, self.sharded)

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups if self.optimizer else []

    def devices(self) -> dict[str, torch.device]:
        return {name: shards.local(each).device for name, each in self.weights.items()}

    def trained_devices(self) -> set[torch.device]:
        """The devices of the optimizer's parameters."""
        return {shards.local(each).device for group in self._groups for each in group["params"]}

    def optimizer_state(self) -> dict[str, Any]:
        """`optimizer.state`, by weight name."""
        state = self.optimizer.state if self.optimizer else {}
        return {name: found for name, each in self.weights.items() if (found := state.get(each))}

    def state(self) -> State:
        if not self.sharded:
            return {"weights": self.weights, "buffers": self.buffers, "optimizer": self.optimizer_state()}
        states = self.optimizer_state()
        return {
            "weights": {name: shards.local(each) for name, each in self.weights.items()},
            "buffers": {name: shards.local(each) for name, each in self.buffers.items()},
            "optimizer": {name: shards.local_state(each, self.weights[name], name) for name, each in states.items()},
        }

    def gradients(self) -> dict[str, torch.Tensor]:
        """The gradients of the optimizer's parameters."""
        trained = {id(each) for group in self._groups for each in group["params"]}
        return {
            name: shards.local_like(each.grad, each, f"the gradient of {name!r}") if self.sharded else each.grad
            for name, each in self.weights.items()
            if each.grad is not None and id(each) in trained
        }

    def groups(self) -> list[dict[str, Any]]:
        """`param_groups` in stored form, in which "params" is the parameters' names joined by NUL."""
        return [
            _storable(group | {"params": "\0".join(self._names[id(each)] for each in group["params"])})
            for group in self._groups
        ]

    def aliases(self) -> dict[str, str]:
        """Maps each second name of a tied weight, and each buffer that the optimizer trains, to its recorded name."""
        pairs = ((alias, self._names.get(id(each))) for alias, each in self._state_dict.items())
        return {alias: name for alias, name in pairs if name and name != alias}

    def check_fits(self, state: State, where: str) -> None:
        """Check names, dtypes and shapes before loading. PyTorch would cast or broadcast, or fail halfway through."""
        ours = self.state()
        for part in STATE_PARTS:
            for name in ours[part] | state[part]:
                here, there = (_describe(each[part], name) for each in (ours, state))
                if here == there or (not self.optimizer and name.startswith(OPTIMIZER_ONLY)):
                    continue
                if "missing" in (here, there) or part == "weights" or not self._is_resizable(name):
                    raise InvalidInputError(f"{name!r} is {here} in the model, but {there} in {where}")

    def _is_resizable(self, buffer: str) -> bool:
        """Quantization observers resize their buffers at their first input, and when they are loaded."""
        modules = {without_wrapper_prefixes(f"{path}."): each for path, each in self.model.named_modules()}
        owner = modules.get(buffer.rpartition(".")[0] + ".")
        return any(kind.__module__.startswith("torch.ao.quantization.") for kind in type(owner).__mro__)

    def check_shards(self, recorded: Mapping[str, Shard], where: str) -> None:
        """With another device mesh, a shard of the same shape may have another offset."""
        for name, tensor in (self.weights | self.buffers).items():
            if shards.is_dtensor(tensor) and (here := shards.shard_of(tensor, name)) != recorded.get(name):
                raise InvalidInputError(
                    f"this rank's shard of {name!r} begins at {list(here.offset)} of {list(here.whole)}, and that of "
                    f"{where} does not; shard the model as it was when it was recorded"
                )

    def load_model(self, state: State) -> None:
        state_dict = self.model.state_dict(keep_vars=True)
        with torch.no_grad():
            for name, weight in self.weights.items():
                shards.local(weight).copy_(state["weights"][name])
        for key, buffer in state_dict.items():
            if (name := without_wrapper_prefixes(key)) in state["buffers"]:
                state_dict[key] = shards.distribute_like(state["buffers"][name], buffer)
        self.model.load_state_dict(state_dict)

    def load_optimizer(
        self,
        states: Mapping[str, Any],
        groups: list[dict[str, Any]],
        environment: Mapping[str, Any],
        sharded_keys: Collection[str],
    ) -> None:
        """This avoids `load_state_dict`, which would cast the state to each parameter's dtype."""
        if not self.optimizer:
            return
        del self._groups[len(groups) :]
        self._groups.extend(dict(self.optimizer.defaults, params=[]) for _ in groups[len(self._groups) :])
        self.optimizer.state.clear()
        for weight in self.weights.values():  # otherwise the next backward pass would add to stale gradients
            weight.grad = None
        for number, (group, recorded) in enumerate(zip(self._groups, groups, strict=True)):
            placement = GroupPlacement.recorded(environment, number, recorded)
            group["params"][:] = [self.weights[name] for name in parameter_names(recorded)]
            group.update(placement.settings(recorded, group["params"]))
            for name in set(parameter_names(recorded)) & set(states):
                weight = self.weights[name]
                state = self.optimizer.state[weight] = placement.state(states[name], shards.local(weight))
                for key in sharded_keys:
                    if key in state:
                        state[key] = shards.distribute_like(state[key], weight)


def parameter_names(*recorded_groups: Mapping[str, Any]) -> list[str]:
    return [name for group in recorded_groups for name in group["params"].split("\0") if name]


def plain_defaults(optimizer: Optimizer) -> dict[str, Any]:
    """`optimizer.defaults` with numbers for tensors. A replay uses them only as arguments of the constructor."""
    return {key: _to_python(each, torch.Tensor) for key, each in _storable(optimizer.defaults).items()}


def _describe(tensors: Mapping[str, Any], name: str) -> str:
    if name not in tensors:
        return "missing"
    tensor = tensors[name]
    return f"{tensor.dtype}{list(tensor.shape)}" if isinstance(tensor, torch.Tensor) else "no tensor"


def _storable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the values that cannot be stored, such as functions. An optimizer that needs them has its own."""
    kept = {}
    for key, value in settings.items():
        value = _to_python(value, np.generic)  # a NumPy scalar would be read back as a tensor, which rounds differently
        try:
            if not isinstance(value, float | int | str | None):
                flatten(value)
        except GradStoreError:
            continue
        kept[key] = value
    return kept


def _to_python(value: Any, kind: Any) -> Any:
    """Replace each instance of `kind` in `value` by a Python number or list."""
    if type(value) in (tuple, list):
        return type(value)(_to_python(each, kind) for each in value)
    if not isinstance(value, kind):
        return value
    if isinstance(value, np.float32 | np.float16):
        warnings.warn(
            f"a setting of the optimizer is a NumPy {value.dtype}, which a replay treats as a Python float and may "
            "round differently; convert it with float(), or the run may restore only at its snapshots",
            stacklevel=1,
        )
    return value.item() if math.prod(value.shape) == 1 else value.tolist()
