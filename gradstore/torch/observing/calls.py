"""Follow the calls of a model's modules and its backward passes, and tell which module made each autograd node.

PyTorch's hooks would not do. A hook on a module stays in its pickles and copies, breaks TorchScript, and turns off the
fast path of `nn.TransformerEncoderLayer`. A global hook gets no keyword arguments, and makes `torch.compile` warn. So
`nn.Module.__call__` and `torch.autograd.backward` are wrapped for as long as any tracker is open.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import nn

from gradstore.torch import compat
from gradstore.torch.device import graphs
from gradstore.torch.live import inner_model
from gradstore.torch.observing.tensors import tensors_of

_trackers: list["CallTracker"] = []
_wrappers = ExitStack()


@dataclass(eq=False, slots=True)
class ModuleCall:
    module: nn.Module
    parent: "ModuleCall | None"
    number: int
    """Calls are numbered as they begin. So while a call runs, every call with a higher number is inside it."""
    is_recomputation: bool
    """Whether activation checkpointing has made this call, during a backward pass."""
    is_reached: bool = False
    """For an outermost call, whether a backward pass has gone through it."""
    rows: Any = None
    """For an outermost call that is observed, where its rows go."""

    @property
    def outermost(self) -> "ModuleCall":
        return self.parent.outermost if self.parent else self


class _RunningCall(threading.local):
    call: ModuleCall | None = None


class CallTracker:
    """A subclass overrides the `on_` methods. An error in one of them goes to `on_error`, and not to the user."""

    names: dict[nn.Module, str] | None = None
    """The model's modules. While this is None, any module that has a parameter counts."""
    follows_graph = False
    """Whether to note which call made each autograd node."""
    skips_inner_calls = False
    """Whether the tracker has no use for calls inside the running one. If no tracker has, those are not followed."""

    def __init__(self) -> None:
        self.per_thread, self._numbers, self._key = _RunningCall(), count(), object()

    @contextmanager
    def tracking(self) -> Iterator[None]:
        """Blocks may overlap, also those of one tracker."""
        if not _trackers:
            _wrappers.enter_context(compat.wrapping_eager_calls(nn.Module, "__call__", _on_module_call))
            _wrappers.enter_context(compat.wrapping_eager_calls(torch.autograd, "backward", _on_backward))
        _trackers.append(self)
        try:
            yield
        finally:
            if self in _trackers:
                _trackers.remove(self)
            if not _trackers:
                _wrappers.close()

    def on_enter(self, call: ModuleCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...

    def on_exit(self, call: ModuleCall, result: Any) -> None: ...

    def on_backward(self, roots: list[torch.Tensor]) -> None:
        """Not called for the nested backward passes of activation checkpointing."""

    def on_backward_end(self) -> None: ...

    def on_node(self, node: Any, call: ModuleCall, leaving: list[int]) -> None:
        """`call` has made this node. `leaving` indexes those of its edges that lead to a leaf, or out of the call."""

    def on_error(self, error: Exception) -> None: ...

    @property
    def running(self) -> ModuleCall | None:
        return self.per_thread.call

    def maker_of(self, node: Any) -> ModuleCall | None:
        """The call whose own code made this autograd node. Requires `follows_graph`."""
        return node.metadata.get(self._key) if node else None

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModuleCall | None:
        module, parent = inner_model(module), self.per_thread.call
        is_known = module in self.names if self.names is not None else parent or any(True for _ in module.parameters())
        if not is_known or (parent and parent.module is module):  # the latter is the call inside DDP's own
            return None
        node = compat.running_node()
        parent = parent or self.maker_of(node)
        call = ModuleCall(module, parent, next(self._numbers), node is not None)
        self._claim_nodes((args, kwargs), parent)
        self.on_enter(call, args, kwargs)
        return call

    def _exit(self, call: ModuleCall, result: Any) -> None:
        self._claim_nodes(result, call)
        self.on_exit(call, result)

    def _begin_backward(self, roots: Any) -> None:
        if node := compat.running_node():
            self._claim_nodes(roots, self.maker_of(node))
        else:
            self.on_backward([each for _, each in tensors_of(roots)])

    def _claim_nodes(self, value: Any, call: ModuleCall | None) -> None:
        """Mark the unmarked nodes that lead to `value`. A mark is kept in its node, so it keeps no graph alive."""
        if not self.follows_graph or not torch.is_grad_enabled():
            return
        key = self._key
        pending: list[Any] = [each.grad_fn for _, each in tensors_of(value) if each.grad_fn]
        while pending:
            if key in (node := pending.pop()).metadata:
                continue
            node.metadata[key], leaving = call, []
            for index, (target, _) in enumerate(node.next_functions):
                if hasattr(target, "variable"):
                    leaving.append(index)
                elif target and key not in target.metadata:
                    pending.append(target)
                elif target and call and not ((maker := target.metadata[key]) and maker.number >= call.number):
                    leaving.append(index)
            if call:
                self.on_node(node, call, leaving)

    def guarded(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return method(*arguments)
        except Exception as error:
            return self.on_error(error)


def _active_trackers() -> Iterable[CallTracker]:
    return () if torch.jit.is_tracing() or graphs.is_capturing() else dict.fromkeys(_trackers)  # type: ignore[attr-defined, no-untyped-call]


def _on_module_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[bool, Any], None] | None:
    for tracker in _trackers:
        if not (tracker.skips_inner_calls and tracker.per_thread.call):
            break
    else:
        return None
    entered = []
    for tracker in _active_trackers():
        if call := tracker.guarded(tracker._enter, args[0], args[1:], kwargs):
            entered.append((tracker, call, tracker.per_thread.call))
    for tracker, call, _ in entered:
        tracker.per_thread.call = call
    return partial(_on_module_return, entered)


def _on_module_return(entered: list[tuple[CallTracker, ModuleCall, Any]], has_returned: bool, result: Any) -> None:
    for tracker, _, before in entered:
        tracker.per_thread.call = before
    for tracker, call, _ in entered if has_returned else ():
        tracker.guarded(tracker._exit, call, result)


def _on_backward(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[bool, Any], None] | None:
    for tracker in _active_trackers():
        tracker.guarded(tracker._begin_backward, args[0] if args else kwargs.get("tensors"))
    return None if compat.running_node() else _on_backward_return


def _on_backward_return(_has_returned: bool, _result: Any) -> None:
    for tracker in _active_trackers():
        tracker.guarded(tracker.on_backward_end)


if hasattr(os, "register_at_fork"):  # a data loader's worker must not collect what nobody will read
    os.register_at_fork(after_in_child=_trackers.clear)
