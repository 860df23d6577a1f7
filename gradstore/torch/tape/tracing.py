"""Watch the operators of a training step through a dispatch mode, and record those that may lead to its gradients.

The results of a call that is not recorded, such as one of the data pipeline, are inputs to the calls that read them.
"""

import os
import weakref
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from itertools import count
from typing import Any

import torch
from torch import nn

from gradstore.torch import compat, switches
from gradstore.torch.observing.calls import ModuleCall
from gradstore.torch.observing.observer import Observer
from gradstore.torch.tape.inputs import Inputs, digest_of, outside_use, portable_digest
from gradstore.torch.tape.operators import Operator, default_generator, operator_of, tensors_among
from gradstore.torch.tape.parsing import MAX_CALLS
from gradstore.torch.tape.trace import BatchTensor, Call, Slot, Trace, Use, calls_leading_to
from gradstore.torch.tape.tracking import Track, Tracks
from gradstore.torch.tape.views import is_dense, view_of

MAX_INPUT_BYTES = 1 << 30
"""The most that a trace holds in copies. A long evaluation that sums its losses would otherwise hold every batch."""
WAITING_CALLS = 4
"""When a trace is cut down, so many of the model's last calls may still be waiting for their backward pass."""

_tracers = weakref.WeakSet["Tracer"]()


class Tracer:
    """It traces the thread that calls `resume`, and the backward passes that this thread starts."""

    obstacle: str | None = None
    """Why the step cannot be taped."""
    left_out: str | None = None
    """The last operator that depended on the weights and could not be recorded, with the reason."""
    has_run_compiled_code = False
    rounds_differently: str | None = None
    """An operator whose result or gradient PyTorch may round differently while it is traced."""

    def __init__(self, observer: Observer) -> None:
        """`observer` tells which module is running, and what the batch is."""
        self.inputs, self.tracks = Inputs(), Tracks()
        self._observer, observer.on_batch = observer, self._on_batch
        self._batch: list[tuple[ModuleCall | None, BatchTensor]] = []
        self.flags: set[object] = set()
        """The backend flags under which the step's kernels ran."""
        self._numbers, self._next_review = count(), (0, 0)
        self._mode, self.is_on = compat.DispatchHook(self._dispatch), False
        self._watching = ExitStack()
        self._watching.enter_context(compat.watching_compiled_calls(self._on_compiled_call))
        _tracers.add(self)

    def resume(self) -> None:
        self.is_on = True
        self._mode.insert()

    def pause(self, briefly: bool = False) -> None:
        """`briefly` promises that `resume` follows within the same call of `optimizer.step()`."""
        self.is_on = False
        self._mode.remove(briefly)

    def close(self) -> None:
        self.pause()
        self._watching.close()
        self._batch.clear()
        self.tracks.clear()

    def begin(self, weights: Iterable[torch.Tensor], gradients: Iterable[torch.Tensor] = ()) -> None:
        """Start a new trace. `gradients` are those of the last trace that a later update of the step may use."""
        self.tracks.clear()
        self._batch.clear()
        self.obstacle, self.left_out, self.flags = None, None, set()
        self.has_run_compiled_code = False
        for each in filter(is_dense, weights):
            self.tracks.hold(each, "weight")
        for each in gradients:
            self.tracks.hold(each, "gradient")

    def trace_to(self, gradients: Mapping[str, Any]) -> Trace:
        """The calls that computed these gradients. Its outputs lack those that came from elsewhere."""
        tracks = {name: self.tracks.of(each) for name, each in gradients.items() if is_dense(each)}
        known = {name: track for name, track in tracks.items() if track and track.slot.kind != "weight"}
        outputs = {name: Use(track.slot, view_of(gradients[name])) for name, track in known.items()}
        batch = [each for call, each in self._batch if not call or call.is_reached]
        calls = calls_leading_to([*(track.writer for track in known.values()), *(each.writer for each in batch)])
        return Trace(calls, outputs, batch, self._observer.names or {})

    def _on_batch(self, call: ModuleCall | None, name: str, tensor: torch.Tensor) -> None:
        """A tensor that recorded calls have computed is cloned on the tape, since the model may overwrite it."""
        if not self.is_on or self.obstacle or not is_dense(tensor):
            return
        if (track := self.tracks.of(tensor)) and track.depends_on_weights:
            return
        track = track and self.tracks.of(tensor := tensor.detach().clone())
        self.is_on = False
        try:
            if track:
                use = Use(track.slot, view_of(tensor))
            else:
                use, flat = outside_use(tensor.detach())
                use.slot.input = self.inputs.copy_of(flat)
            self._batch.append((call, BatchTensor(name, use, track.writer if track else None, portable_digest(tensor))))
        finally:
            self.is_on = True

    def _on_compiled_call(self) -> None:
        if self.is_on and torch.is_grad_enabled():
            self.obstacle = "it runs code under torch.compile, whose fused kernels a tape cannot see"
        self.has_run_compiled_code = True

    def _dispatch(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.is_on or self.obstacle:
            return function(*args, **kwargs)
        operator, pending = operator_of(function), None
        try:
            if not operator.is_view:
                pending = self._before_call(operator, args, kwargs)
            elif args and type(args[0]) is not torch.Tensor and isinstance(args[0], nn.Parameter):
                self.tracks.of(args[0])
        except Exception as error:  # tracing must never end the training
            self.obstacle = f"tracing {operator.name} failed ({error!r})"
        try:
            result = function(*args, **kwargs)
        except BaseException:  # it may have written a part of its result
            self.tracks.forget(pending.written if pending else ())
            raise
        try:
            if pending:
                self._after_call(pending, result)
        except Exception as error:
            self.obstacle = f"tracing {operator.name} failed ({error!r})"
        return result

    def _before_call(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> "_PendingCall | None":
        """None if the call is not to be recorded."""
        if operator.has_other_forward and not (args[0].requires_grad and torch.is_grad_enabled()):
            self.rounds_differently = operator.name
        if operator.has_running_statistics:
            args, statistics = operator.without_running_statistics(args, kwargs)
            self.tracks.forget(tensors_among(statistics))
        tensors = tensors_among((*args, *kwargs.values()) if kwargs else args)
        tracks = {id(each): self.tracks.of(each) for each in tensors}
        if written := tensors_among(operator.written(args, kwargs)) if operator.writes else []:
            tracks |= {id(each): self.tracks.before_write(each, operator.is_zeroing) for each in written}
            if not operator.returns_new_tensors and not any(tracks[id(each)] for each in written):
                return None
        if tensors and not any(tracks.values()) and not operator.reads_only_shape:
            return None
        if not operator.is_allowed or not all(tracks[id(each)] or is_dense(each) for each in tensors):
            if written or operator.returns_new_tensors:
                self._leave_out(operator, "is not one that a tape can hold", tracks.values(), written)
            return None
        if operator.reads_backend_flags:
            self.flags.add(switches.read_for_kernels())
        if operator.has_other_backward and tensors[-1].requires_grad and torch.is_grad_enabled():
            self.rounds_differently = operator.name
        return _PendingCall(operator, args, kwargs, tensors, tracks, written)

    def _leave_out(self, operator: Operator, reason: str, tracks: Iterable[Any], written: list[torch.Tensor]) -> None:
        if any(track and track.depends_on_weights for track in tracks):
            self.left_out = f"the operator {operator.name} {reason}"
        self.tracks.forget(written)

    def _after_call(self, pending: "_PendingCall", result: Any) -> None:
        operator, tracks, written = pending.operator, pending.tracks, pending.written
        returned = [result] if type(result) is torch.Tensor else tensors_among((result,))
        depends_on_weights = any([track.depends_on_weights for track in tracks])  # noqa: C419
        if not all(map(is_dense, returned)):
            return self._leave_out(operator, "gives a tensor that is not dense", tracks, written)
        if pending.in_order is not None and digest_of(pending.in_order) != digest_of(result):
            reason = "is not deterministic; call torch.use_deterministic_algorithms(True)"
            return self._leave_out(operator, reason, tracks, written)
        inputs = []
        if outside := pending.outside:
            # An operator that picks from a large tensor, as in `data[indices]`, belongs to the data pipeline.
            if not depends_on_weights and sum(s.nbytes for s, _ in outside) > sum(each.nbytes for each in returned):
                return self.tracks.forget(written)
            for slot, flat in outside:
                slot.input = self.inputs.copy_of(flat)
                inputs.append(slot.input)

        results: list[Use | None] = []
        changed, known = pending.written_tracks, {id(each.untyped_storage()) for each in pending.tensors}
        for track in changed:
            track.slot.nbytes = max(track.slot.nbytes, track.storage().nbytes())  # `out=` may have enlarged it
        for tensor in returned:
            if id(storage := tensor.untyped_storage()) in known:
                results.append(None)
            else:
                known.add(id(storage))
                changed.append(self.tracks.add(storage, slot := Slot("computed", tensor.device, storage.nbytes())))
                results.append(Use(slot, view_of(tensor)))
        number, needs = next(self._numbers), [track.writer for track in tracks if track.writer]
        call = Call(
            number,
            operator,
            torch.is_grad_enabled(),
            pending.args,
            pending.kwargs,
            results,
            needs,
            inputs,
            pending.draw(),
            self._observer.place(),
        )
        for track in changed:
            track.writer, track.depends_on_weights = call, depends_on_weights
        if number >= self._next_review[0] or self.inputs.copied_bytes >= self._next_review[1]:
            self._limit_memory(number)
        return None

    def _limit_memory(self, number: int) -> None:
        """Measure the calls that are still needed. If they are too many, forget them all."""
        self._next_review = number + MAX_CALLS // 4, self.inputs.copied_bytes + MAX_INPUT_BYTES // 4
        waiting = list(dict.fromkeys(call for call, _ in self._batch))[-WAITING_CALLS:]
        self._batch = [(call, each) for call, each in self._batch if not call or call.is_reached or call in waiting]
        calls = self.tracks.needed_calls()
        held_bytes = sum(each.nbytes for each in {each for call in calls for each in call.inputs})
        if len(calls) > MAX_CALLS // 2 or held_bytes > MAX_INPUT_BYTES:
            self.left_out = f"a trace holds at most {MAX_CALLS // 2} calls and {MAX_INPUT_BYTES} bytes of inputs"
            self.tracks.forget_calls()


class _PendingCall:
    """A call that has not run yet. Its arguments are described now, since it may change them."""

    in_order: torch.Tensor | None = None
    """The result with deterministic algorithms, if the call's own may differ from that."""
    _random: tuple[torch.Generator, torch.Tensor] | None = None

    def __init__(
        self,
        operator: Operator,
        args: Any,
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        tracks: dict[int, Track | None],
        written: list[torch.Tensor],
    ) -> None:
        self.operator, self.tensors, self.written, self._tracks = operator, tensors, written, tracks
        self.tracks = [track for track in tracks.values() if track]
        self.written_tracks = [track for each in written if (track := tracks[id(each)])]
        self.outside: list[tuple[Slot, torch.Tensor]] = []
        self.args = list(map(self._described, args))
        self.kwargs = {key: self._described(each) for key, each in kwargs.items()} if kwargs else kwargs
        if operator.is_random:
            device = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
            generator = operator.argument("generator", args, kwargs) or default_generator(device)
            self._random = generator, generator.get_state()
        if operator.is_unordered and args[0].is_cpu and torch.get_num_threads() > 1:
            self.in_order = operator.run_in_order(args[0].clone() if written else args[0], *args[1:], **kwargs)

    def _described(self, value: Any) -> Any:
        if id(value) not in self._tracks:
            is_nested = type(value) in (list, tuple) and value and type(value[0]) is not int
            return list(map(self._described, value)) if is_nested else value
        if track := self._tracks[id(value)]:
            track.slot.is_read = True
            return Use(track.slot, view_of(value))
        use, flat = outside_use(value)
        if not self.operator.reads_only_shape:
            self.outside.append((use.slot, flat.clone() if any(value is each for each in self.written) else flat))
        return use

    def draw(self) -> tuple[torch.device, torch.Tensor, torch.Tensor] | None:
        if not self._random:
            return None
        generator, before = self._random
        return None if torch.equal(after := generator.get_state(), before) else (generator.device, before, after)


def _close_tracers() -> None:
    """A data loader's forked worker inherits the dispatch mode of the thread that started it."""
    for tracer in list(_tracers):
        tracer.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_tracers)
