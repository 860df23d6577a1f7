"""A live model and optimizer, seen as a state: read it, and load one."""

import math
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from gradstore.errors import GradStoreError, InvalidInputError
from gradstore.recording.run import State
from gradstore.runs.ranks import Shard
from gradstore.torch import shards
from gradstore.torch.device.placement import GroupPlacement
from gradstore.values.tree import flatten

LOOSE = "optimizer:"  # begins the name of a parameter that the optimizer has and the model does not


def inner_optimizer(optimizer: Any) -> Optimizer:
    """Accelerate and Lightning wrap the optimizer that does the work."""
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
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _inner_model(model.module)
    return _inner_model(model._orig_mod) if "_orig_mod" in model._modules else model


def _plain(name: str) -> str:
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


class Live:
    """Looks at the objects as they are now. Make another once their parameters may have changed.

    Of a DTensor, its states and gradients hold this rank's shard.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer | None, before: "Live | None" = None) -> None:
        self.model, self.optimizer = _inner_model(model), optimizer and inner_optimizer(optimizer)
        if not before:
            shards.reshard(self.model)
        self.weights: dict[str, torch.Tensor] = {_plain(name): each for name, each in self.model.named_parameters()}
        # From a forward pass to the next backward pass, FSDP shows whole weights in place of the optimizer's.
        self.sharded: dict[str, torch.Tensor] = (
            before.sharded if before else {name: each for name, each in self.weights.items() if shards.is_dtensor(each)}
        )
        self._names = {id(each): name for name, each in (*self.weights.items(), *self.sharded.items())}
        self.weights |= self.sharded
        for number, group in enumerate(self._groups):
            for place, loose in enumerate(group["params"]):
                if id(loose) not in self._names:
                    name = self._names[id(loose)] = f"{LOOSE}{number}.{place}"
                    self.weights[name] = loose
        entries = _own_state(self.model) if self.sharded else self.model.state_dict(keep_vars=True).items()
        self._entries = {_plain(name): each for name, each in entries}
        self.buffers = {name: each for name, each in self._entries.items() if id(each) not in self._names}

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups if self.optimizer else []

    def devices(self) -> dict[str, torch.device]:
        """By weight."""
        return {name: shards.local(each).device for name, each in self.weights.items()}

    def trained_devices(self) -> set[torch.device]:
        """Those of the optimizer's parameters."""
        return {shards.local(each).device for group in self._groups for each in group["params"]}

    def moments(self) -> dict[str, Any]:
        """The optimizer's own state, by weight."""
        state = self.optimizer.state if self.optimizer else {}
        return {name: found for name, each in self.weights.items() if (found := state.get(each))}

    def state(self) -> State:
        weights, buffers, moments = self.weights, self.buffers, self.moments()
        if self.sharded:
            moments = {name: shards.local_state(each, weights[name], name) for name, each in moments.items()}
            weights, buffers = (
                {name: shards.local(each) for name, each in part.items()} for part in (weights, buffers)
            )
        return {"weights": weights, "buffers": buffers, "optimizer": moments}

    def gradients(self) -> dict[str, torch.Tensor]:
        """Those that the optimizer sees or, without one, all."""
        own = {id(each) for group in self._groups for each in group["params"]} if self.optimizer else self._names
        return {
            name: shards.local_like(each.grad, each, f"the gradient of {name!r}") if self.sharded else each.grad
            for name, each in self.weights.items()
            if each.grad is not None and id(each) in own
        }

    def groups(self) -> list[dict[str, Any]]:
        """`param_groups`, with the names of the parameters in one string; see `members`."""
        return [
            storable(group | {"params": "\0".join(self._names[id(each)] for each in group["params"])})
            for group in self._groups
        ]

    def aliases(self) -> dict[str, str]:
        """For each further name of a tied weight, and for a buffer that the optimizer trains, its first."""
        named = ((name, self._names.get(id(each))) for name, each in self._entries.items())
        return {name: first for name, first in named if first and first != name}

    def check_fits(self, state: State, where: str) -> None:
        """PyTorch would cast or broadcast where it can, and stop halfway where it cannot."""
        ours = self.state()
        for part in ("weights", "buffers"):
            for name in ours[part] | state[part]:
                here, there = (_describe(each[part], name) for each in (ours, state))
                if here != there and "missing" not in (here, there) and part == "buffers" and self._resizes(name):
                    continue
                if here != there and (self.optimizer or not name.startswith(LOOSE)):
                    raise InvalidInputError(f"{name!r} is {here} in the model, but {there} in {where}")

    def _resizes(self, buffer: str) -> bool:
        """Observers learn the shape of their buffers from their first input, or when they are loaded."""
        owner = {_plain(f"{path}."): each for path, each in self.model.named_modules()}.get(
            buffer.rpartition(".")[0] + "."
        )
        return any(kind.__module__.startswith("torch.ao.quantization.") for kind in type(owner).__mro__)

    def check_shards(self, recorded: Mapping[str, Shard], where: str) -> None:
        """Under another mesh, a shard of the same shape may lie elsewhere."""
        for name, tensor in (self.weights | self.buffers).items():
            if shards.is_dtensor(tensor) and (here := shards.shard_of(tensor, name)) != recorded.get(name):
                raise InvalidInputError(
                    f"this rank's shard of {name!r} begins at {list(here.offset)} of {list(here.whole)}, and that of "
                    f"{where} does not; shard the model as it was when it was recorded"
                )

    def load_model(self, state: State) -> None:
        entries = self.model.state_dict(keep_vars=True)
        with torch.no_grad():
            for name, weight in self.weights.items():
                shards.local(weight).copy_(state["weights"][name])
        for name, buffer in entries.items():
            if _plain(name) in state["buffers"]:
                entries[name] = shards.spread_like(state["buffers"][_plain(name)], buffer)
        self.model.load_state_dict(entries)

    def load_optimizer(
        self,
        moments: Mapping[str, Any],
        groups: list[dict[str, Any]],
        environment: Mapping[str, Any],
        sharded_state: Collection[str],
    ) -> None:
        """Not by `load_state_dict`, which casts the state to each parameter's dtype."""
        if not self.optimizer:
            return
        del self._groups[len(groups) :]
        self._groups.extend(dict(self.optimizer.defaults, params=[]) for _ in groups[len(self._groups) :])
        self.optimizer.state.clear()
        for weight in self.weights.values():  # or the next step would add to the gradients of other weights
            weight.grad = None
        for number, (group, recorded) in enumerate(zip(self._groups, groups, strict=True)):
            placement = GroupPlacement.recorded(environment, number, recorded)
            group["params"][:] = [self.weights[name] for name in members(recorded)]
            group.update(placement.settings(recorded, group["params"]))
            for name in set(members(recorded)) & set(moments):
                weight = self.weights[name]
                state = self.optimizer.state[weight] = placement.state(moments[name], shards.local(weight))
                for key in sharded_state:
                    if key in state:
                        state[key] = shards.spread_like(state[key], weight)


def _own_state(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The items of `state_dict`, without its hooks: FSDP's frees the whole weights, which costs another all-gather."""
    for path, module in model.named_modules(remove_duplicate=False):
        own: dict[str, Any] = module._parameters | module._buffers
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            own["_extra_state"] = module.get_extra_state()
        for name, each in own.items():
            if name not in module._non_persistent_buffers_set and (each is not None or name == "_extra_state"):
                yield f"{path}.{name}" if path else name, each


def members(group: Mapping[str, Any]) -> list[str]:
    """The names of a recorded group's parameters."""
    return list(filter(None, group["params"].split("\0")))


def _describe(named: Mapping[str, Any], name: str) -> str:
    if name not in named:
        return "missing"
    return f"{named[name].dtype}{list(named[name].shape)}" if isinstance(named[name], torch.Tensor) else "no tensor"


def storable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Without functions and the like, which an optimizer that needs them brings along itself."""
    kept = {}
    for key, value in settings.items():
        value = _python_numbers(value, np.generic)  # it would come back as a tensor, which rounds otherwise
        try:
            if not isinstance(value, float | int | str | None):
                flatten(value)
        except GradStoreError:
            continue
        kept[key] = value
    return kept


def plain_defaults(optimizer: Optimizer) -> dict[str, Any]:
    """For its constructor, without tensors. The groups keep the values that a step uses."""
    return {key: _python_numbers(each, torch.Tensor) for key, each in storable(optimizer.defaults).items()}


def _python_numbers(value: Any, kind: Any) -> Any:
    """`value`, with a number or list for each scalar or array of that kind."""
    if type(value) in (tuple, list):
        return type(value)(_python_numbers(each, kind) for each in value)
    if not isinstance(value, kind):
        return value
    if isinstance(value, np.float32 | np.float16):
        warnings.warn(
            f"a setting of the optimizer is a NumPy {value.dtype}, which a replay takes for a float and may round "
            "otherwise; convert it with float(), or the run may restore only at its snapshots",
            stacklevel=1,
        )
    return value.item() if math.prod(value.shape) == 1 else value.tolist()
