"""A live model and optimizer, seen as a state: read it, and load one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from gradstore.errors import GradStoreError, InvalidInputError
from gradstore.recording.run import State
from gradstore.values.tree import flatten

LOOSE = "optimizer:"  # begins the name of a parameter that the optimizer has and the model does not


def inner_optimizer(optimizer: Any) -> Optimizer:
    """Accelerate and Lightning wrap the optimizer that does the work."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise InvalidInputError(f"expected a torch.optim.Optimizer, not a {type(optimizer).__name__}")
    return optimizer


def _inner_model(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InvalidInputError(f"expected a torch.nn.Module, not a {type(model).__name__}")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _inner_model(model.module)
    return _inner_model(model._orig_mod) if "_orig_mod" in model._modules else model


def _plain(name: str) -> str:
    return name.replace("_orig_mod.", "")


class Live:
    """Looks at the objects as they are now. Make another once their parameters may have changed."""

    def __init__(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        self.model, self.optimizer = _inner_model(model), optimizer and inner_optimizer(optimizer)
        self.weights: dict[str, torch.Tensor] = {_plain(name): each for name, each in self.model.named_parameters()}
        self._names = {id(each): name for name, each in self.weights.items()}
        for number, group in enumerate(self._groups):
            for place, loose in enumerate(group["params"]):
                if id(loose) not in self._names:
                    name = self._names[id(loose)] = f"{LOOSE}{number}.{place}"
                    self.weights[name] = loose
        self._entries = self.model.state_dict(keep_vars=True)

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups if self.optimizer else []

    def state(self) -> State:
        moments = self.optimizer.state if self.optimizer else {}
        return {
            "weights": self.weights,
            "buffers": {_plain(name): each for name, each in self._entries.items() if id(each) not in self._names},
            "optimizer": {name: moments[each] for name, each in self.weights.items() if moments.get(each)},
        }

    def gradients(self) -> dict[str, torch.Tensor]:
        """Those that the optimizer sees or, without one, all."""
        own = {id(each) for group in self._groups for each in group["params"]} if self.optimizer else self._names
        return {name: each.grad for name, each in self.weights.items() if each.grad is not None and id(each) in own}

    def groups(self) -> list[dict[str, Any]]:
        """`param_groups`, with the names of the parameters in one string; see `members`."""
        return [
            storable(group | {"params": "\0".join(self._names[id(each)] for each in group["params"])})
            for group in self._groups
        ]

    def aliases(self) -> dict[str, str]:
        """For each further name of a tied weight, its first."""
        named = ((_plain(name), self._names.get(id(each))) for name, each in self._entries.items())
        return {name: first for name, first in named if first and first != name}

    def check_fits(self, state: State, where: str) -> None:
        """PyTorch would cast or broadcast where it can, and stop halfway where it cannot."""
        ours = self.state()
        for part in ("weights", "buffers"):
            for name in ours[part] | state[part]:
                here, there = (_describe(each[part], name) for each in (ours, state))
                if here != there and (self.optimizer or not name.startswith(LOOSE)):
                    raise InvalidInputError(f"{name!r} is {here} in the model, but {there} in {where}")

    def load_model(self, state: State) -> None:
        with torch.no_grad():
            for name, weight in self.weights.items():
                weight.copy_(state["weights"][name])
        buffers = {name: state["buffers"][_plain(name)] for name in self._entries if _plain(name) in state["buffers"]}
        self._entries.update(buffers)
        self.model.load_state_dict(self._entries)

    def load_optimizer(self, moments: Mapping[str, Any], groups: list[dict[str, Any]]) -> None:
        """Not by `load_state_dict`, which casts the state to each parameter's dtype."""
        if not self.optimizer:
            return
        del self._groups[len(groups) :]
        self._groups.extend(dict(self.optimizer.defaults, params=[]) for _ in groups[len(self._groups) :])
        self.optimizer.state.clear()
        for group, recorded in zip(self._groups, groups, strict=True):
            group["params"][:] = [self.weights[name] for name in members(recorded)]
            group.update({key: value for key, value in recorded.items() if key != "params"})
            for name in set(members(recorded)) & set(moments):
                self.optimizer.state[self.weights[name]] = placed_state(moments[name], self.weights[name], group)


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
        value = _python_numbers(value)
        try:
            if not isinstance(value, float | int | str | None):
                flatten(value)
        except GradStoreError:
            continue
        kept[key] = value
    return kept


def _python_numbers(value: Any) -> Any:
    """A NumPy scalar would come back as a tensor, with which optimizers round otherwise."""
    if type(value) in (tuple, list):
        return type(value)(map(_python_numbers, value))
    return value.item() if isinstance(value, np.generic) else value


def placed(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """On the device of `like` and, if it has its shape, with its strides: kernels round by the order in memory."""
    if tensor.is_sparse or tensor.shape != like.shape or tensor.stride() == like.stride():
        return tensor.to(like.device)
    return torch.empty_like(like, dtype=tensor.dtype).copy_(tensor)


def placed_state(state: Any, weight: torch.Tensor, group: Mapping[str, Any]) -> Any:
    if isinstance(state, dict):
        on_host = () if group.get("fused") or group.get("capturable") else ("step",)
        return {key: each if key in on_host else placed_state(each, weight, group) for key, each in state.items()}
    if isinstance(state, list):
        return [placed_state(each, weight, group) for each in state]
    return placed(state, weight) if isinstance(state, torch.Tensor) else state
