"""Get this rank's shard of a DTensor, and its position in the whole tensor. Nothing here communicates."""

import sys
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from gradstore.errors import InvalidInputError
from gradstore.runs.ranks import Shard
from gradstore.torch import compat


def class_if_imported(module: str, name: str) -> Any:
    """The class for an `isinstance` check, or `()` if its module is not imported. Importing it takes a second."""
    return getattr(sys.modules.get(module), name, ())


def is_dtensor(value: object) -> bool:
    is_plain = type(value) in (torch.Tensor, nn.Parameter)  # the fast path
    return not is_plain and isinstance(value, class_if_imported("torch.distributed.tensor", "DTensor"))


def fsdp_modules(model: nn.Module) -> list[Any]:
    kind = class_if_imported("torch.distributed.fsdp", "FSDPModule")
    return [module for module in model.modules() if isinstance(module, kind)] if kind else []


def reshard(model: nn.Module) -> None:
    """Put the shards back into the model, if a forward pass has left unsharded weights there."""
    for module in fsdp_modules(model):
        module.reshard()


def local(value: Any) -> Any:
    """A view of a DTensor's local shard. Any other value is returned as it is."""
    if not is_dtensor(value):
        return value
    with torch.no_grad():
        return value.to_local()


def local_like(value: Any, weight: Any, what: str) -> Any:
    """The shard of a gradient or optimizer state. A rank can replay alone only if it is sharded like its weight."""
    if is_dtensor(value) and (not is_dtensor(weight) or _layout(value) != _layout(weight)):
        raise InvalidInputError(
            f"cannot record {what}: it is {_describe(value)}, but its weight is {_describe(weight)}; "
            "the two must be sharded in the same way"
        )
    return local(value)


def local_state(state: Any, weight: torch.Tensor, name: str) -> Any:
    if not isinstance(state, dict):
        return state
    return {key: local_like(each, weight, f"the optimizer's {key!r} of {name!r}") for key, each in state.items()}


def distribute_like(shard: Any, like: Any) -> Any:
    """The inverse of `local`, for a value that is sharded in the same way as `like`."""
    if not is_dtensor(like):
        return shard
    # `DTensor.from_local` would move the shard of an offloaded weight to the mesh's device.
    dtensor = torch.empty_like(like, dtype=shard.dtype, requires_grad=False)
    local(dtensor).copy_(shard)
    return dtensor


def shard_of(tensor: Any, name: str) -> Shard:
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    if (coordinate := mesh.get_coordinate()) is None:
        return Shard(shape, shape)
    found = _offset_and_shape(shape, tuple(tensor.placements), tuple(mesh.shape), tuple(coordinate))
    held = local(tensor)
    if not found or (found[1] != held.shape and (held.numel() or 0 not in found[1])):
        raise InvalidInputError(
            f"cannot record {name!r}: it is {_describe(tensor)}, which does not give this rank one block of it; "
            "redistribute it to Shard and Replicate placements"
        )
    return Shard(shape, found[0])


@lru_cache(4096)
def _offset_and_shape(
    shape: tuple[int, ...], placements: tuple[Any, ...], mesh: tuple[int, ...], coordinate: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Split each axis's indices as PyTorch splits the tensor. Returns None if the shard is not one contiguous block."""
    axes = [torch.arange(size, device="cpu") for size in shape]
    for placement, count, index in zip(placements, mesh, coordinate, strict=True):
        if stripe_count := compat.shard_stripes(placement):
            stripes = axes[placement.dim].chunk(stripe_count)
            chunks = [chunk for stripe in stripes for chunk in stripe.chunk(count)[index : index + 1]]
            axes[placement.dim] = torch.cat([axes[placement.dim][:0], *chunks])
        elif not placement.is_replicate():
            return None
    if any((axis.diff() != 1).any() for axis in axes):
        return None
    offset = tuple(int(axis[0]) if len(axis) else size for axis, size in zip(axes, shape, strict=True))
    return offset, tuple(map(len, axes))


def _layout(tensor: Any) -> tuple[object, ...]:
    return tensor.shape, tensor.placements, tensor.device_mesh


def _describe(tensor: Any) -> str:
    return f"{list(tensor.shape)} as {list(tensor.placements)}" if is_dtensor(tensor) else "not a DTensor"
