"""Every use of PyTorch's private names. tests/torch/test_compat.py fails by name when a release changes one."""

import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import update_wrapper
from importlib import import_module
from itertools import chain
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any, cast

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from gradstore.torch.intercepting import intercepting

SERIAL_ELEMENTS = 32768
"""ATen's grain size: an elementwise operator on more elements than this uses several threads."""
COLLECTIVES, INDEX_PUTS = "c10d", ("index_put", "_index_put_impl", "_unsafe_index_put")
UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
"""Operators that make views, although their schemas do not say so."""
INTERNAL_KERNELS = ("native_", "_native_", "mkldnn_", "_fft", "_scaled_dot", "_weight_norm", "_embedding", "_cdist")
"""The beginnings of the names of operators that only PyTorch's own functions call."""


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


def has_step_hooks(optimizer: Any) -> bool:
    """False for an object that only looks like an Optimizer, and for a subclass that skips its base's constructor."""
    return hasattr(type(optimizer).step, "hooked") and "_optimizer_step_pre_hooks" in vars(optimizer)


@contextmanager
def without_global_step_hooks() -> Iterator[None]:
    module = vars(sys.modules[Optimizer.__module__])
    hooks = {name: module[name] for name in ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")}
    module.update({name: OrderedDict() for name in hooks})
    try:
        yield
    finally:
        module.update(hooks)


def blank_optimizer(kind: type[Optimizer]) -> Optimizer:
    """An instance whose constructor has not run. It has only what PyTorch's wrapper around `step` needs."""
    blank = object.__new__(kind)
    blank._optimizer_step_pre_hooks, blank._optimizer_step_post_hooks = OrderedDict(), OrderedDict()
    return blank


def is_bookkeeping(name: str, value: object) -> bool:
    """Whether an attribute of an optimizer or tensor is not its state, but was set by PyTorch or by a hook."""
    if name in ("step", "register_step_pre_hook"):
        return callable(value)
    is_hooks = name.startswith("_optimizer_") and name.endswith("_hooks")
    return is_hooks or name.startswith("_dynamo_") or name in ("_opt_called", "_is_param", "grad_scale", "found_inf")


def own_data(tensor: torch.Tensor) -> torch.Tensor | None:
    """The data of a subclass that has its own operators, as a plain tensor. None for a wrapper, which has no data."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunctionSubclass():
        return torch.Tensor._make_subclass(torch.Tensor, tensor) if tensor.data_ptr() else None


def blank_subclass(
    kind: Any, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], device: torch.device, data: Any
) -> Any:
    """An instance of a tensor subclass without attributes. No constructor runs."""
    if data is not None:
        return torch.Tensor._make_subclass(kind, data.to(device))
    return torch.Tensor._make_wrapper_subclass(kind, shape, strides, dtype=dtype, device=device)


def refusing_collectives(error: Callable[[str], Exception]) -> Any:
    """Within a `with` block, an operator that communicates with other ranks raises `error(name)` instead."""

    def call(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if COLLECTIVES in operator.namespace:
            raise error(str(operator))
        return operator(*args, **kwargs)

    return DispatchHook(call)


def without_dispatch_modes() -> Any:
    """Within a `with` block, no dispatch mode sees this thread's operators. They must take only ordinary tensors."""
    return torch._C._DisableTorchDispatch()


def never_compiled(function: Callable[..., Any]) -> Any:
    """Like `torch.compiler.disable`, but the compiler is imported only at the first call."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined]


def compiler_stance() -> str:
    """The value that `torch.compiler.set_stance` has set."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return frames._stance.stance if frames else "default"


def is_extra_state(name: str) -> bool:
    """Whether this key of a `state_dict` has the result of a module's `get_extra_state`."""
    return name.rpartition(".")[2] == "_extra_state"


def buffer_slots(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """The module and key of each registered buffer, including those that are None."""
    modules = model.named_modules(remove_duplicate=False)
    return {f"{path}.{key}".lstrip("."): (module, key) for path, module in modules for key in module._buffers}


def registries_of(modules: Iterable[nn.Module]) -> list[dict[Any, Any]]:
    """The dicts in which modules keep their parameters, buffers, children and state-dict hooks."""
    read = attrgetter("_parameters", "_buffers", "_modules", "_state_dict_hooks", "_state_dict_pre_hooks")
    return list(chain.from_iterable(map(read, modules)))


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


def uncompiled(model: nn.Module) -> nn.Module:
    """The module that `torch.compile` has wrapped, or else `model` itself."""
    return cast(nn.Module, model._modules["_orig_mod"]) if "_orig_mod" in model._modules else model


def without_wrapper_prefixes(name: str) -> str:
    """A parameter's name without the parts that `torch.compile` and activation checkpointing insert."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def without_wrapper_parts(module_name: str) -> str:
    return without_wrapper_prefixes(f"{module_name}.").removesuffix(".")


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


class DispatchHook(TorchDispatchMode):
    """Calls `handler(operator, args, kwargs)` in place of each operator that runs in this thread or its backward pass.

    Unlike a mode in a `with` block, it can be inserted and removed while the user's own modes are on.
    """

    supports_higher_order_operators = True

    def __init__(self, handler: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handler, self._set_compiler = handler, torch._C._dynamo.eval_frame.set_eval_frame
        _skip_compiling(DispatchHook.__torch_dispatch__.__code__)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:  # PyTorch's own wrapper for that costs more than tracing a view
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:  # otherwise `torch.compile` would silently run eagerly
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        compiler = self._set_compiler(None)
        try:
            return self._handler(func, args, kwargs or {})
        finally:
            self._set_compiler(compiler)

    def insert(self) -> None:
        """It goes below the other modes, so that it sees the operators that really run."""
        _set_modes([self, *(each for each in _modes() if each is not self)])

    def remove(self, briefly: bool = False) -> None:
        """Compiled code and inference mode restore the dispatcher's flags at their end, and the flag for modes must
        not outlast the last mode. So within those the hook stays, unless it is removed only briefly."""
        stack = (frame for frame, _ in traceback.walk_stack(None))
        if self in _modes() and (briefly or not (torch.is_inference_mode_enabled() or is_compiled_call(stack))):
            _set_modes([each for each in _modes() if each is not self])


def _modes() -> list[Any]:
    return [each for each in _get_current_dispatch_mode_stack() if not hasattr(each, "_mode_key")]


def _set_modes(modes: list[Any]) -> None:
    for _ in _modes():
        torch._C._pop_torch_dispatch_stack(None)
    for mode in modes:
        torch._C._push_on_torch_dispatch_stack(mode)


def watching_compiled_calls(callback: Callable[[], None]) -> AbstractContextManager[None]:
    """Within a `with` block, call `callback` whenever a function or module from `torch.compile` is entered."""

    def on_entry(from_stance: Callable[[Any], Any], compiler: Any) -> Any:
        if (compiler := from_stance(compiler)) is not None:
            callback()
        return compiler

    return intercepting(import_module("torch._dynamo.eval_frame"), "_callback_from_stance", on_entry)


@contextmanager
def wrapping_eager_calls(owner: Any, name: str, before: Callable[[Any, Any], Any]) -> Iterator[None]:
    """Within a `with` block, call `before(args, kwargs)` before the function `owner.name`, except in compiled code.

    `before` may return a function, which is then called with whether the function has returned, and with its result.
    """
    original, frames = getattr(owner, name), torch._C._dynamo.eval_frame
    is_open = [True]

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not is_open or frames.get_eval_frame_callback() is not None:
            return original(*args, **kwargs)
        after, has_returned, result = before(args, kwargs), False, None
        try:
            result, has_returned = original(*args, **kwargs), True
            return result
        finally:
            if after:
                after(has_returned, result)

    _skip_compiling(wrapper.__code__)
    setattr(owner, name, update_wrapper(wrapper, original))
    try:
        yield
    finally:
        is_open.clear()
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)


def _skip_compiling(code: CodeType) -> None:
    """Keep `torch.compile` from starting a graph in this code, without the slow import of the compiler."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "skip_code"):
        frames.skip_code(code)
    else:
        actions = frames._FrameAction
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT))


def running_node() -> Any:
    """The autograd node that this thread is executing, or None outside a backward pass."""
    return torch._C._current_autograd_node()


def is_checkpoint_node(node: Any) -> bool:
    """Whether this node runs the nested backward pass of reentrant activation checkpointing."""
    return bool(node.name() == "CheckpointFunctionBackward")


def saved_target(node: Any) -> torch.Tensor | None:
    """The target that the node of a loss function has saved. Reading one under checkpointing would recompute it."""
    saved = getattr(node, "_raw_saved_target", None)
    return None if saved is None or getattr(saved, "unpack_hook", True) else node._saved_target


def operator_schema(operator: Any) -> tuple[dict[str, bool], bool]:
    """Whether the operator writes to each of its arguments, by name and in order; and whether it makes tensors."""
    if not (schema := getattr(operator, "_schema", None)):  # a higher-order operator, such as `torch.cond`
        return {}, True
    arguments = {each.name: bool(each.alias_info and each.alias_info.is_write) for each in schema.arguments}
    return arguments, any("Tensor" in str(each.type) and not each.alias_info for each in schema.returns)


def enum_arguments(operator: Any) -> dict[str, type]:
    """The arguments for which the operator also accepts an integer, without checking its range."""
    kinds = {"ScalarType": torch.dtype, "Layout": torch.layout, "MemoryFormat": torch.memory_format}
    arguments = operator._schema.arguments if hasattr(operator, "_schema") else ()
    return {each.name: kind for each in arguments for name, kind in kinds.items() if name in str(each.real_type)}


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether this is one of autograd's zero tensors, which have no memory."""
    return tensor._is_zerotensor()


def negated_view(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)
