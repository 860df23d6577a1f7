"""The state of PyTorch's global random generators: the CPU's, and those of the model's devices."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from gradstore.torch.device.placement import CPU, replay_device


def read(devices: Collection[torch.device]) -> dict[str, Any]:
    """The current CUDA device's generator is always included, since a model on another device may draw from it."""
    states = {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }
    modules: dict[torch.device, Any] = {
        device: getattr(torch, device.type, None) for device in sorted(devices, key=str)
    }
    own = {
        str(device): each.get_rng_state(device) for device, each in modules.items() if hasattr(each, "get_rng_state")
    }
    return states | ({"devices": own} if own else {})


def load(states: Mapping[str, Any], new_devices: Mapping[str, torch.device]) -> None:
    """Set the generators in `states`. `new_devices` maps a recorded device to the one that now has its weights."""
    if "torch" in states:
        torch.set_rng_state(torch.as_tensor(states["torch"], device=CPU))
    if states.get("cuda") is not None and torch.cuda.is_available():
        torch.cuda.init()  # or PyTorch would defer the state, and then apply an earlier `manual_seed` after it
        torch.cuda.set_rng_state(torch.as_tensor(states["cuda"], device=CPU))
    for name, state in states.get("devices", {}).items():
        if (device := replay_device(name, new_devices.get(name))) != CPU:
            torch.get_device_module(device).set_rng_state(torch.as_tensor(state, device=CPU), device)
