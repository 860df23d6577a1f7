"""Check that a recorded state fits a live model, and load it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from gradstore.errors import InvalidInputError
from gradstore.recording.objects import kind_of
from gradstore.recording.run import State
from gradstore.recording.weight_digests import differences
from gradstore.runs.ranks import Shard
from gradstore.torch import compat, shards
from gradstore.torch.compat import without_wrapper_prefixes
from gradstore.torch.live import OPTIMIZER_ONLY, LiveModel
from gradstore.torch.objects import TorchObjects, dtype_and_shape, has_own_dispatch, is_plain


def check_fits(live: LiveModel, state: State, where: str) -> None:
    """Check names, dtypes and shapes before loading. PyTorch would cast or broadcast, or fail halfway through.

    A buffer may have another shape, since caches, observers and extra state grow during training.
    """
    empty_slots = {name for name, (owner, key) in _buffer_slots(live.model).items() if getattr(owner, key) is None}
    for part, ours in (("weights", live.weights), ("buffers", live.buffers)):
        theirs = state[part]
        for name in ours | theirs:
            if (name in ours and is_lazy(ours[name])) or name in empty_slots or kind_of(theirs.get(name)) == "unknown":
                continue
            here, there = (_describe(each, name, with_shape=part == "weights") for each in (ours, theirs))
            is_extra_state = name in ours and name in theirs and compat.is_extra_state(name)
            if here != there and not is_extra_state and (live.optimizers or not name.startswith(OPTIMIZER_ONLY)):
                here, there = (_describe(each, name, with_shape=True) for each in (ours, theirs))
                raise InvalidInputError(f"{name!r} is {here} in the model, but {there} in {where}")
    for name, buffer in live.model.named_buffers():
        if buffer.is_meta and not any(buffer is each for each in live.buffers.values()):
            raise InvalidInputError(
                f"{name!r} is on the meta device, and {where} cannot fill it because it is not in the state_dict; "
                "build that module on a real device"
            )


def _describe(values: Mapping[str, Any], name: str, with_shape: bool) -> str:
    if name not in values:
        return "missing"
    value = shards.local(values[name])
    if not (layout := dtype_and_shape(value)):
        return "no tensor"
    text = f"{layout[0]}{list(layout[1]) if with_shape else ''}"
    if kind_of(value):
        return f"a {value['name'].partition(':')[2]} of {text}"
    return f"a {type(value).__qualname__} of {text}" if has_own_dispatch(value) else text


def _buffer_slots(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    return {without_wrapper_prefixes(name): slot for name, slot in compat.buffer_slots(model).items()}


def check_shards(live: LiveModel, recorded: Mapping[str, Shard], where: str) -> None:
    """With another device mesh, a shard of the same shape may have another offset."""
    for name, tensor in (live.weights | live.buffers).items():
        if shards.is_dtensor(tensor) and (here := shards.shard_of(tensor, name)) != recorded.get(name):
            raise InvalidInputError(
                f"this rank's shard of {name!r} begins at {list(here.offset)} of {list(here.whole)}, and that of "
                f"{where} does not; shard the model as it was when it was recorded"
            )


@torch.no_grad()
def load_model(live: LiveModel, state: State) -> None:
    """Each parameter keeps its identity, even one on the meta device, so optimizers and tied weights stay valid."""
    objects = TorchObjects(live.model)
    for name, weight in live.weights.items():
        if name in state["weights"]:
            _load_tensor(weight, state["weights"][name], objects)
    for name, (owner, key) in _buffer_slots(live.model).items():
        buffer, stored = getattr(owner, key), state["buffers"].get(name)
        is_resized = buffer is None or (is_plain(buffer) and dtype_and_shape(buffer) != dtype_and_shape(stored))
        if is_plain(stored) and is_resized:
            setattr(owner, key, stored.to(buffer.device if buffer is not None else _device_of(live), copy=True))

    # `load_state_dict` serves extra state and load hooks. It ignores keys that only a module's `state_dict` knows, such
    # as the scales of a 4-bit weight, so each tensor is also loaded in place.
    state_dict = live.model.state_dict(keep_vars=True)
    for key, buffer in list(state_dict.items()):
        is_tensor = isinstance(buffer, torch.Tensor)
        if (name := without_wrapper_prefixes(key)) in state["buffers"]:
            stored = state["buffers"][name]
            if is_tensor and not compat.is_extra_state(key) and _fits(buffer, stored):
                _load_tensor(buffer, stored, objects)
            else:
                state_dict[key] = objects.rebuild(stored, buffer)
        if is_tensor and (is_lazy(buffer) or (has_own_dispatch(buffer) and not shards.is_dtensor(buffer))):
            del state_dict[key]
    live.model.load_state_dict(state_dict, strict=False)
    _check_loaded(live, state["buffers"])


def _fits(buffer: torch.Tensor, stored: Any) -> bool:
    if is_lazy(buffer):
        return True
    return dtype_and_shape(shards.local(buffer)) == dtype_and_shape(stored) and not buffer.is_quantized


def _device_of(live: LiveModel) -> torch.device:
    return next(iter(live.devices().values()), torch.device("cpu"))


def _load_tensor(tensor: torch.Tensor, stored: Any, objects: TorchObjects) -> None:
    if kind_of(stored) == "unknown":
        return
    if is_lazy(tensor):
        tensor.materialize(stored.shape, dtype=stored.dtype)
    if tensor.is_meta:
        filled = objects.rebuild(stored) if kind_of(stored) else stored.clone()
        filled = shards.distribute_like(filled, tensor)
        if isinstance(tensor, nn.Parameter):
            filled = nn.Parameter(filled, tensor.requires_grad)
        vars(filled).update(vars(tensor) | vars(filled))
        torch.utils.swap_tensors(tensor, filled)
    elif kind_of(stored):
        objects.rebuild(stored, tensor)
    else:
        shards.local(tensor).copy_(stored)


def _check_loaded(live: LiveModel, buffers: Mapping[str, Any]) -> None:
    """A module may compute a value of its `state_dict` and have no way to load it."""
    state_dict = {without_wrapper_prefixes(key): each for key, each in live.model.state_dict(keep_vars=True).items()}
    names = [name for name, each in buffers.items() if is_plain(each) and is_plain(state_dict.get(name))]
    names = [name for name in names if not compat.is_extra_state(name)]
    if wrong := differences(*({name: each[name] for name in names} for each in (state_dict, buffers))):
        raise InvalidInputError(
            f"the model does not load {next(iter(wrong))!r}, so it is now only partly restored; "
            "build it in the same way as the model that was recorded"
        )
