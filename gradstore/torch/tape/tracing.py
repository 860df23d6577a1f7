"""Watch the operators of a training step through a dispatch mode, and note those that lead to its gradients.

A storage is *tracked* if the tape can reproduce its values: it is a weight, or a noted call has written it. Any other
tensor is copied as an input when a noted call reads it. So it is always correct to stop tracking a storage, and that
is what happens to the results of a call that is not noted.
"""

import os
import weakref
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import nn

from gradstore.torch import compat
from gradstore.torch.tape.inputs import Inputs, digest_of, outside_use
from gradstore.torch.tape.operators import Operator, default_generator, operator_of, tensors_among
from gradstore.torch.tape.parsing import MAX_CALLS
from gradstore.torch.tape.trace import Call, Slot, Trace, Use, calls_leading_to
from gradstore.torch.tape.views import ALIGNMENT, flat_view, is_dense, view_of

MAX_INPUT_BYTES = 1 << 30
"""The most that a trace holds in copies. A long evaluation that sums its losses would otherwise hold every batch."""

_tracers = weakref.WeakSet["Tracer"]()


@dataclass(slots=True)
class _Track:
    storage: Any
    """A weak reference, whose callback ends the tracking."""
    slot: Slot
    writer: Call | None
    depends_on_weights: bool
    was_resizable: bool
    """`Tensor.numpy()` makes a storage unresizable, which is the only sign that NumPy may write to it."""


@dataclass
class Observations:
    """What the tracer has seen since the last update, apart from the calls."""

    obstacle: str | None = None
    """Why the step cannot be taped."""
    left_out: str | None = None
    """The last operator that depended on the weights and could not be noted, with the reason."""
    is_exposed: bool = False
    """Whether NumPy had access to a tensor before the step's last use of it."""
    has_written_weights: bool = False
    other_backward: str | None = None
    """An operator whose gradient PyTorch rounds differently while it is traced."""


class Tracer:
    """It traces the thread that calls `resume`, and the backward passes that this thread starts."""

    def __init__(self) -> None:
        self.inputs, self.seen = Inputs(), Observations()
        self._tracks: dict[int, _Track] = {}  # by the id of the storage
        self._numbers, self._next_review = count(), (0, 0)
        self._mode, self._is_on = compat.DispatchHook(self._dispatch), False
        self._watching = ExitStack()
        self._watching.enter_context(compat.watching_compiled_calls(self._on_compiled_call))
        _tracers.add(self)

    def resume(self) -> None:
        self._is_on = True
        self._mode.insert()

    def pause(self, briefly: bool = False) -> None:
        """`briefly` promises that `resume` follows within the same call of `optimizer.step()`."""
        self._is_on = False
        self._mode.remove(briefly)

    def close(self) -> None:
        self.pause()
        self._watching.close()
        self._tracks.clear()

    def begin(self, weights: Iterable[torch.Tensor], gradients: Iterable[torch.Tensor] = ()) -> None:
        """Start a new trace. `gradients` are those of the last trace that a later update of the step may use."""
        self._tracks.clear()
        self.seen = Observations()
        for each in filter(is_dense, weights):
            self._hold(each, "weight")
        for each in gradients:
            self._hold(each, "gradient")

    def trace_to(self, gradients: Mapping[str, Any]) -> Trace:
        """The calls that computed these gradients. Its outputs lack those that came from elsewhere."""
        tracks = {name: self._track_of(each) for name, each in gradients.items() if is_dense(each)}
        known = {name: track for name, track in tracks.items() if track and track.slot.kind != "weight"}
        outputs = {name: Use(track.slot, view_of(gradients[name])) for name, track in known.items()}
        return Trace(calls_leading_to(track.writer for track in known.values()), outputs)

    def _on_compiled_call(self) -> None:
        if self._is_on and torch.is_grad_enabled():
            self.seen.obstacle = "it runs code under torch.compile, whose fused kernels a tape cannot see"

    def _dispatch(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._is_on or self.seen.obstacle:
            return function(*args, **kwargs)
        operator, finish = operator_of(function), None
        try:
            if not operator.is_view:
                finish = self._before_call(operator, args, kwargs)
            elif args and issubclass(type(args[0]), nn.Parameter):
                self._track_of(args[0])
        except Exception as error:  # tracing must never end the training
            self.seen.obstacle = f"tracing {operator.name} failed ({error})"
        try:
            result = function(*args, **kwargs)
        except BaseException:  # it may have written a part of its result
            self._forget(tensors_among(operator.written(args, kwargs)))
            raise
        try:
            if finish:
                finish(result)
        except Exception as error:
            self.seen.obstacle = f"tracing {operator.name} failed ({error})"
        return result

    def _before_call(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """If the call may be noted, returns the function that does so, given its result."""
        noted_args, statistics = operator.without_running_statistics(args, kwargs)
        written = tensors_among(operator.written(args, kwargs))
        self._forget(tensors_among(statistics))
        for tensor in written:
            self._before_write(operator, tensor)
        tensors = tensors_among((*noted_args, *kwargs.values()))
        tracks = {id(each): self._track_of(each) for each in tensors}
        for tensor in written:  # a write to a weight is not noted, since the recorder stores the result as an edit
            if (track := tracks[id(tensor)]) and track.slot.kind == "weight":
                tracks[id(tensor)] = None
        if tensors and not operator.reads_only_shape and not any(tracks.values()):
            return None
        if written and not operator.returns_new_tensors and not any(tracks[id(each)] for each in written):
            return None
        if not operator.is_allowed or not all(tracks[id(each)] or is_dense(each) for each in tensors):
            if written or operator.returns_new_tensors:
                self._leave_out(operator, "is not one that a tape can hold", tracks.values(), written)
            return None
        if operator.has_other_backward and tensors[-1].requires_grad and torch.is_grad_enabled():
            self.seen.other_backward = operator.name
        return _PendingCall(self, operator, noted_args, kwargs, tensors, tracks, written).finish

    def _before_write(self, operator: Operator, tensor: torch.Tensor) -> None:
        track = self._track_of(tensor)
        if track and track.slot.held is not None:
            self._keep_values(track, tensor)
        elif not track and operator.is_zeroing and is_dense(tensor) and _fills_storage(tensor):
            # With `zero_grad(set_to_none=False)`, this is where a gradient's storage enters the step.
            storage = tensor.untyped_storage()
            self._track(storage, Slot("input", tensor.device, storage.nbytes(), storage.data_ptr() % ALIGNMENT))

    def _keep_values(self, track: _Track, tensor: torch.Tensor) -> None:
        """Copy a held storage before it is overwritten, if the tape needs the present values."""
        slot, storage = track.slot, tensor.untyped_storage()
        assert slot.held is not None
        if (slot.is_read or slot.kind == "gradient") and slot.held.untyped_storage() is storage:
            slot.held = slot.held.clone()
        if slot.kind == "weight":
            self.seen.has_written_weights = True
            self._hold(tensor, "weight")

    def _leave_out(self, operator: Operator, reason: str, tracks: Iterable[Any], written: list[torch.Tensor]) -> None:
        if reason and any(track and track.depends_on_weights for track in tracks):
            self.seen.left_out = f"the operator {operator.name} {reason}"
        self._forget(written)

    def _forget(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            if (track := self._track_of(tensor)) and track.slot.held is not None:
                self._keep_values(track, tensor)
            if track and track.slot.kind != "weight":
                del self._tracks[id(tensor.untyped_storage())]

    def _track_of(self, tensor: torch.Tensor) -> _Track | None:
        kind = type(tensor)
        if (kind is not torch.Tensor or tensor.layout != torch.strided or tensor.is_nested) and not is_dense(tensor):
            return None
        storage = tensor.untyped_storage()
        track = self._tracks.get(id(storage))
        if issubclass(kind, nn.Parameter) and not (track and track.slot.kind == "weight"):
            return self._hold(tensor, "weight")  # of any model, so that a teacher's forward pass is on the tape too
        if track and track.was_resizable and not storage.resizable() and track.slot.kind != "weight":
            if not track.depends_on_weights:  # such as a batch that was allocated here and filled through NumPy
                del self._tracks[id(storage)]
                return None
            self.seen.is_exposed = True
        return track

    def _hold(self, tensor: torch.Tensor, kind: Any) -> _Track:
        """Track a storage whose values are looked up only at the end of the step."""
        storage = tensor.untyped_storage()
        nbytes = storage.nbytes()
        whole = flat_view(tensor.dtype, nbytes // tensor.dtype.itemsize).on(storage)
        slot = Slot(kind, tensor.device, nbytes, storage.data_ptr() % ALIGNMENT, held=whole, origin=id(storage))
        return self._track(storage, slot, depends_on_weights=True)

    def _track(self, storage: Any, slot: Slot, depends_on_weights: bool = False) -> _Track:
        key, tracks = id(storage), self._tracks
        reference = weakref.ref(storage, lambda _: tracks.pop(key, None))
        track = tracks[key] = _Track(reference, slot, None, depends_on_weights, storage.resizable())
        return track

    def _limit_memory(self, number: int) -> None:
        """Now and then, measure the calls that are still needed. If they are too many, forget them all."""
        if number < self._next_review[0] and self.inputs.copied_bytes < self._next_review[1]:
            return
        self._next_review = number + MAX_CALLS // 4, self.inputs.copied_bytes + MAX_INPUT_BYTES // 4
        calls = calls_leading_to(track.writer for track in list(self._tracks.values()))
        held_bytes = sum(each.nbytes for each in {each for call in calls for each in call.inputs})
        if len(calls) > MAX_CALLS // 2 or held_bytes > MAX_INPUT_BYTES:
            self.seen.left_out = f"a trace holds at most {MAX_CALLS // 2} calls and {MAX_INPUT_BYTES} bytes of inputs"
            for key in [key for key, track in list(self._tracks.items()) if track.writer]:
                self._tracks.pop(key, None)


class _PendingCall:
    """A call between its arguments, which must be described before it changes them, and its result."""

    def __init__(
        self,
        tracer: Tracer,
        operator: Operator,
        args: Any,
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        tracks: dict[int, _Track | None],
        written: list[torch.Tensor],
    ) -> None:
        self._tracer, self._operator, self._tracks, self._written = tracer, operator, tracks, written
        self._tensors = tensors
        self._outside: list[tuple[Slot, torch.Tensor]] = []
        self._args = [self._described(each) for each in args]
        self._kwargs = {key: self._described(each) for key, each in kwargs.items()}
        self._random = self._in_order = None
        if operator.is_random:
            device = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
            generator = operator.argument("generator", args, kwargs) or default_generator(device)
            self._random = generator, generator.get_state()
        if operator.is_unordered and args[0].is_cpu and torch.get_num_threads() > 1:
            self._in_order = operator.run_in_order(args[0].clone() if written else args[0], *args[1:], **kwargs)

    def _described(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            is_nested = type(value) in (list, tuple) and value and type(value[0]) is not int
            return [self._described(each) for each in value] if is_nested else value
        if track := self._tracks[id(value)]:
            track.slot.is_read = True
            return Use(track.slot, view_of(value))
        use, flat = outside_use(value)
        if any(value is each for each in self._written):
            flat = flat.clone()
        if not self._operator.reads_only_shape:
            self._outside.append((use.slot, flat))
        return use

    def finish(self, result: Any) -> None:
        tracer, operator, written = self._tracer, self._operator, self._written
        tracks = [track for track in self._tracks.values() if track]
        depends_on_weights = any(track.depends_on_weights for track in tracks)
        returned = tensors_among((result,))
        if not all(map(is_dense, returned)):
            return tracer._leave_out(operator, "gives a tensor that is not dense", tracks, written)
        if self._in_order is not None and digest_of(self._in_order) != digest_of(result):
            reason = "is not deterministic; call torch.use_deterministic_algorithms(True)"
            return tracer._leave_out(operator, reason, tracks, written)
        # An operator that picks from a large tensor, as in `data[indices]`, belongs to the data pipeline.
        outside_bytes = sum(slot.nbytes for slot, _ in self._outside)
        if outside_bytes and not depends_on_weights and outside_bytes > sum(each.nbytes for each in returned):
            return tracer._leave_out(operator, "", tracks, written)

        for slot, flat in self._outside:
            slot.input = tracer.inputs.copy_of(flat)
        known = {id(each.untyped_storage()) for each in self._tensors}
        results: list[Use | None] = []
        changed = [track for each in written if (track := self._tracks[id(each)])]
        for tensor in returned:
            if id(storage := tensor.untyped_storage()) in known:
                results.append(None)
                continue
            known.add(id(storage))
            changed.append(tracer._track(storage, Slot("computed", tensor.device, storage.nbytes())))
            results.append(Use(changed[-1].slot, view_of(tensor)))
        needs = [track.writer for track in tracks if track.writer]
        inputs = [slot.input for slot, _ in self._outside if slot.input]
        number, is_grad_enabled = next(tracer._numbers), torch.is_grad_enabled()
        call = Call(number, operator, is_grad_enabled, self._args, self._kwargs, results, needs, inputs, self._draw())
        for track in changed:
            track.writer, track.depends_on_weights = call, depends_on_weights
            track.slot.nbytes = max(track.slot.nbytes, track.storage().nbytes())
        return tracer._limit_memory(number)

    def _draw(self) -> tuple[torch.device, torch.Tensor, torch.Tensor] | None:
        if not self._random:
            return None
        generator, before = self._random
        return None if torch.equal(after := generator.get_state(), before) else (generator.device, before, after)


def _fills_storage(tensor: torch.Tensor) -> bool:
    return tensor.nbytes == view_of(tensor).end == tensor.untyped_storage().nbytes()


def _close_tracers() -> None:
    """A data loader's forked worker inherits the dispatch mode of the thread that started it."""
    for tracer in list(_tracers):
        tracer.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_tracers)
