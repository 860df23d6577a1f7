"""DTensors: this rank's shard of one, and where it lies. Nothing here talks to another rank."""

import sys
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from gradstore.errors import InvalidInputError
from gradstore.runs.ranks import Shard


def loaded(module: str, name: str) -> Any:
    """A class for `isinstance`. Where its module has not been imported nothing is one, and that saves a second."""
    return getattr(sys.modules.get(module), name, ())


def is_dtensor(value: object) -> bool:
    return type(value) not in (torch.Tensor, nn.Parameter) and isinstance(
        value, loaded("torch.distributed.tensor", "DTensor")
    )


def fsdp_modules(model: nn.Module) -> list[Any]:
    kind = loaded("torch.distributed.fsdp", "FSDPModule")
    return [module for module in model.modules() if isinstance(module, kind)] if kind else []


def reshard(model: nn.Module) -> None:
    """Make the model show its shards again, if a forward pass has left whole weights in their place."""
    for module in fsdp_modules(model):
        module.reshard()


def local(value: Any) -> Any:
    """The shard of a DTensor, in the same memory; anything else as it is."""
    if not is_dtensor(value):
        return value
    with torch.no_grad():
        return value.to_local()


def local_like(value: Any, weight: Any, what: str) -> Any:
    """The shard of a gradient or moment. Only if it covers what its weight's does can one rank replay the update."""
    if is_dtensor(value) and (not is_dtensor(weight) or _layout(value) != _layout(weight)):
        raise InvalidInputError(
            f"cannot record {what}: it is {_describe(value)}, but its weight is {_describe(weight)}; "
            "the two must be cut up alike"
        )
    return local(value)


def local_state(state: Any, weight: torch.Tensor, name: str) -> Any:
    if not isinstance(state, dict):
        return state
    return {key: local_like(each, weight, f"the optimizer's {key!r} of {name!r}") for key, each in state.items()}


def spread_like(shard: Any, like: Any) -> Any:
    """The inverse of `local`, for a value that is cut up as `like` is."""
    if not is_dtensor(like):
        return shard
    # Not `from_local`, which would move the shard of an offloaded weight to the mesh's device.
    spread = torch.empty_like(like, dtype=shard.dtype, requires_grad=False)
    local(spread).copy_(shard)
    return spread


def shard_of(tensor: Any, name: str) -> Shard:
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    if (coordinate := mesh.get_coordinate()) is None:
        return Shard(shape, shape)
    found = _block(shape, tuple(tensor.placements), tuple(mesh.shape), tuple(coordinate))
    held = local(tensor)
    if not found or (found[1] != held.shape and (held.numel() or 0 not in found[1])):
        raise InvalidInputError(
            f"cannot record {name!r}: it is {_describe(tensor)}, which does not give this rank one block of it; "
            "redistribute it to Shard and Replicate placements"
        )
    return Shard(shape, found[0])


@lru_cache(4096)
def _block(
    shape: tuple[int, ...], placements: tuple[Any, ...], mesh: tuple[int, ...], coordinate: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The offset and shape of a shard, found by cutting up each axis's indices as PyTorch cuts up the tensor."""
    axes = [torch.arange(size, device="cpu") for size in shape]
    for placement, count, place in zip(placements, mesh, coordinate, strict=True):
        if type(placement).__name__ in ("Shard", "_StridedShard"):  # the latter is FSDP's on top of tensor parallelism
            stripes = axes[placement.dim].chunk(getattr(placement, "split_factor", 1))
            chunks = [chunk for stripe in stripes for chunk in stripe.chunk(count)[place : place + 1]]
            axes[placement.dim] = torch.cat([axes[placement.dim][:0], *chunks])
        elif not placement.is_replicate():
            return None
    if any((axis.diff() != 1).any() for axis in axes):
        return None
    return tuple(int(axis[0]) if len(axis) else size for axis, size in zip(axes, shape, strict=True)), tuple(
        map(len, axes)
    )


def _layout(tensor: Any) -> tuple[object, ...]:
    return tensor.shape, tensor.placements, tensor.device_mesh


def _describe(tensor: Any) -> str:
    return f"{list(tensor.shape)} as {list(tensor.placements)}" if is_dtensor(tensor) else "no DTensor"
