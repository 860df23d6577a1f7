"""Every use of PyTorch's private names. tests/torch/test_compat.py fails by name when a release changes one."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from gradstore.torch.intercepting import intercepting


@contextmanager
def innermost_step_hooks(optimizer: Any, before: Callable[..., Any], after: Callable[..., None]) -> Iterator[None]:
    """Register step hooks that run closer to the update than any of the user's, which may edit gradients or weights."""

    def register_earlier(register: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        handle = register(*arguments, **options)
        optimizer._optimizer_step_pre_hooks.move_to_end(pre.id)
        return handle

    with (
        optimizer.register_step_pre_hook(before) as pre,
        optimizer.register_step_post_hook(after) as post,
        intercepting(optimizer, "register_step_pre_hook", register_earlier),
    ):
        optimizer._optimizer_step_post_hooks.move_to_end(post.id, last=False)
        yield


def copy_without_hooks(optimizer: Optimizer) -> Optimizer:
    """A shallow copy that skips the constructor. It lacks the hooks, and the `step` that a scheduler patches in."""
    twin = object.__new__(type(optimizer))
    for key, value in vars(optimizer).items():
        if key.endswith("_hooks"):
            setattr(twin, key, OrderedDict())
        elif key != "step":
            setattr(twin, key, copy.copy(value) if type(value) is dict else value)
    return twin


def is_checkpoint_init_step(stack: Iterable[FrameType]) -> bool:
    """Whether `torch.distributed.checkpoint` is stepping at learning rate 0, only to create the optimizer's state."""
    return any(frame.f_code.co_name == "_init_optim_state" for frame in stack)


def step_frame(stack: Iterable[FrameType]) -> FrameType:
    """Given a step hook's stack, the frame that lasts for the whole `step()`: the first that is not the compiler's."""
    return next(frame for frame in stack if not frame.f_globals.get("__name__", "").startswith("torch._"))


def is_compiled_call(stack: Iterable[FrameType]) -> bool:
    """Whether a function on the stack was called through `torch.compile`."""
    return any(
        "callback" in frame.f_code.co_freevars and frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"
        for frame in stack
    )


def version_counter(tensor: torch.Tensor) -> int:
    """Increases with each in-place change, except one made through `.data` or by a fused optimizer."""
    return tensor._version


def uncompiled(model: nn.Module) -> nn.Module:
    """The module that `torch.compile` has wrapped, or else `model` itself."""
    return model._modules.get("_orig_mod", model)  # type: ignore[return-value]


def without_wrapper_prefixes(name: str) -> str:
    """A parameter's name without the parts that `torch.compile` and activation checkpointing insert."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def state_dict_without_hooks(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The items of `model.state_dict(keep_vars=True)`, without running any state-dict hook."""
    for path, module in model.named_modules(remove_duplicate=False):
        own: dict[str, Any] = module._parameters | module._buffers
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            own["_extra_state"] = module.get_extra_state()
        for name, each in own.items():
            if name not in module._non_persistent_buffers_set and (each is not None or name == "_extra_state"):
                yield f"{path}.{name}" if path else name, each


def is_initialized_ddp(candidate: object) -> bool:
    """False for a DistributedDataParallel whose constructor has failed. Safe to call on any object, even a proxy."""
    return issubclass(type(candidate), nn.parallel.DistributedDataParallel) and "reducer" in vars(candidate)


def rendezvous_store() -> Any:
    """The key-value store that the ranks of the default process group share."""
    return torch.distributed.distributed_c10d._get_default_store()


def shard_stripes(placement: Any) -> int | None:
    """Into how many stripes a DTensor placement splits its axis before sharding each, or None if it is no shard.

    A plain `Shard` has one stripe. FSDP on top of tensor parallelism has several.
    """
    return getattr(placement, "split_factor", 1) if type(placement).__name__ in ("Shard", "_StridedShard") else None
