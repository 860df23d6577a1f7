"""Record the device and memory layout of each tensor in an update, and reproduce both for a replay.

An update rounds differently on another kind of device, and in some kernels rounding depends on the strides.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from gradstore.errors import parsing

CPU = torch.device("cpu")

Layout = tuple[str, tuple[int, ...] | None]
"""A weight's device and, unless it is contiguous, its axes from the outermost to the innermost."""

PLAIN: Layout = ("cpu", None)


def layout_of(weight: torch.Tensor) -> Layout:
    order = (
        None if weight.is_contiguous() else tuple(sorted(range(weight.ndim), key=lambda axis: -weight.stride()[axis]))
    )
    return str(weight.device), order


def replay_device(recorded: str, preferred: torch.device | None = None) -> torch.device:
    """A device of the recorded kind, or the CPU if this machine has none.

    The choice is `preferred` if that fits, else a distributed rank's current device, else the recorded index.
    """
    kind, _, index = recorded.partition(":")
    accelerator = kind != "cpu" and torch.accelerator.is_available() and torch.accelerator.current_accelerator()
    if not accelerator or accelerator.type != kind:
        return CPU
    if preferred and preferred.type == kind:
        return preferred
    if not index or (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return torch.device(kind, torch.accelerator.current_device_index())
    with parsing("the name of a recorded device"):
        return torch.device(kind, int(index) % torch.accelerator.device_count())


def with_layout(weight: torch.Tensor, device: torch.device, order: tuple[int, ...] | None) -> torch.Tensor:
    if order and weight.is_contiguous():
        return torch.empty_permuted(weight.shape, order, dtype=weight.dtype, device=device).copy_(weight)
    return weight.to(device)


def placed(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`tensor` on the device of `like`. If the shapes are equal, it also gets the strides of `like`."""
    if tensor.is_sparse or tensor.shape != like.shape or tensor.stride() == like.stride():
        return tensor.to(like.device)
    return torch.empty_like(like, dtype=tensor.dtype).copy_(tensor)


def moved(value: Any, device: torch.device) -> Any:
    return _map_tensors(lambda each: each.to(device), value)


def on_host(value: Any) -> Any:
    return _map_tensors(torch.Tensor.cpu, value)


class GroupPlacement(NamedTuple):
    """The exceptions to the default placement in a parameter group: settings on the host, state beside its weight."""

    device_settings: list[str]
    host_state: list[str]

    @staticmethod
    def of_groups(groups: list[dict[str, Any]], state_by_weight: Mapping[Any, Any]) -> list["GroupPlacement"]:
        placements = []
        for group in groups:
            states = (state_by_weight.get(weight) for weight in group["params"] if not weight.is_cpu)
            items = (item for state in states if isinstance(state, dict) for item in state.items())
            host_state = {key: None for key, each in items if isinstance(each, torch.Tensor) and each.is_cpu}
            device_settings = [key for key, each in group.items() if key != "params" and _has_device_tensor(each)]
            placements.append(GroupPlacement(device_settings, list(host_state)))
        return placements

    @staticmethod
    def recorded(environment: Mapping[str, Any], number: int, group: Mapping[str, Any]) -> "GroupPlacement":
        """If no placement was recorded, as in a run on the CPU, assume the usual placement of `torch.optim`."""
        if number < len(placements := environment.get("placements", ())):
            with parsing("the placement of a parameter group"):
                return GroupPlacement(*placements[number])
        return GroupPlacement([], [] if group.get("fused") or group.get("capturable") else ["step"])

    def settings(self, group: Mapping[str, Any], weights: list[torch.Tensor]) -> dict[str, Any]:
        """A recorded parameter group, with `weights` as its parameters and its tensors on the right device."""
        device = weights[0].device if weights else CPU
        changed = {key: moved(group[key], device) for key in self.device_settings if key in group}
        if weights and device == CPU and group.get("capturable"):  # PyTorch refuses `capturable` on the CPU
            changed["capturable"] = False
        return {**group, **changed, "params": weights}

    def state(self, state: Any, weight: torch.Tensor) -> Any:
        """One weight's recorded optimizer state, with its tensors on the right device."""
        to_weight = partial(_map_tensors, partial(placed, like=weight))
        if not isinstance(state, dict):
            return to_weight(state)
        return {key: each if key in self.host_state else to_weight(each) for key, each in state.items()}


def device_names(devices: Collection[torch.device]) -> str | None:
    """The product names of the accelerators among `devices`, such as "NVIDIA H100"."""
    names = {torch.cuda.get_device_name(each) if each.type == "cuda" else each.type for each in devices if each != CPU}
    return ", ".join(sorted(names)) or None


def _has_device_tensor(value: Any) -> bool:
    if type(value) in (list, tuple):
        return any(map(_has_device_tensor, value))
    return isinstance(value, torch.Tensor) and not value.is_cpu


def _map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_tensors(function, each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(function, each) for each in value)
    return function(value) if isinstance(value, torch.Tensor) else value
