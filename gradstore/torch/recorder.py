"""Drive the recorder from an optimizer's step hooks. No hook is stored on the model, so it stays picklable."""

import inspect
import traceback
import warnings
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from gradstore.errors import InvalidInputError
from gradstore.recording.capture import PendingNumber, capture
from gradstore.recording.collectors import standard_collectors
from gradstore.recording.options import Options, parse_options
from gradstore.recording.recorder import Recorder
from gradstore.recording.run import State
from gradstore.recording.step import Step, UpdateInputs
from gradstore.store import Store
from gradstore.torch import compat, shards
from gradstore.torch.collectors.backward_norms import BackwardNorms
from gradstore.torch.collectors.grad_scaling import GradScaling, flag_as_skipped
from gradstore.torch.collectors.local_gradients import LocalGradients
from gradstore.torch.collectors.rank import RankInfo
from gradstore.torch.device import graphs, limits
from gradstore.torch.intercepting import intercepting
from gradstore.torch.live import inner_optimizer
from gradstore.torch.loop import TorchCollector, TorchLoop
from gradstore.torch.ranks import Ranks, check_ranks, find_membership, warn_if_distributed
from gradstore.values.pytorch import dense_spec

_Loss = torch.Tensor | np.ndarray | np.number | float | int


@dataclass(frozen=True, kw_only=True)
class TorchOptions(Options):
    """Options for `gradstore.torch.record()`."""

    backward: bool = False
    ranks: Ranks = "auto"
    group: Any = None
    rank_fingerprints: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ranks(self.ranks)
        for name in ("backward", "rank_fingerprints"):
            if not isinstance(value := getattr(self, name), bool):
                raise InvalidInputError(f"{name} must be True or False, not {value!r}")


def record(
    store: Store, ref: str, model: nn.Module, optimizer: Optimizer, *, scaler: Any = None, **options: Any
) -> "TorchRecorder":
    """Record every `optimizer.step()` under `ref`, until the returned recorder is closed.

    `scaler` is the loop's GradScaler, so that a step which it skips gets a version too. The options are `codec`,
    `snapshot_every`, `extra`, `backward`, `start_step`, `rewind`, `every`, `names`, `window` and `queue_bytes`; see
    docs/recording.md. Under DDP and FSDP2 every rank makes this call; docs/distributed.md explains `ranks`, `group`
    and `rank_fingerprints`. An existing `ref` is resumed; ConflictError is raised if its last step has another state.

        with record(store, "run", model, optimizer, extra={"scheduler": scheduler}):
            train(model, optimizer, scheduler)
    """
    return TorchRecorder(store, ref, model, inner_optimizer(optimizer), scaler, parse_options(TorchOptions, options))


class TorchRecorder(Recorder):
    """The recorder that `gradstore.torch.record` returns."""

    _loop: TorchLoop

    def __init__(
        self, store: Store, ref: str, model: nn.Module, optimizer: Optimizer, scaler: Any, options: TorchOptions
    ) -> None:
        if scaler is not None and not all(hasattr(scaler, each) for each in ("step", "get_scale", "is_enabled")):
            raise InvalidInputError(f"scaler must be a GradScaler, not {scaler!r:.80}")
        membership = find_membership(model, options.ranks, options.group)
        if not membership and options.ranks == "auto":
            warn_if_distributed(ref)
        loop = TorchLoop(model, optimizer, options, membership and membership.rank(ref))
        self._torch_collectors: list[TorchCollector] = [scaling := GradScaling(loop, scaler), RankInfo(loop)]
        if options.backward:
            self._torch_collectors.append(BackwardNorms(loop, self._is_gradient_wanted, scaling))
        if options.rank_fingerprints:
            self._torch_collectors.append(LocalGradients(loop, self._is_gradient_wanted))
        super().__init__(store, ref, loop.live.state(), loop, [*standard_collectors(loop), *self._torch_collectors])

        self._step_frame: FrameType | None = None  # of the outermost `optimizer.step()` that is running
        self._nested_steps = 0
        self._running_step: Step | None = None  # between `_begin_step` and `_finish_step`
        self._state_watch = _OptimizerStateWatch(loop.live.optimizer_state())
        self._hooked_weights: set[torch.Tensor] = set()
        self._warned: set[str] = set()
        self._install_hooks(scaler)

    def log(self, step: int | None = None, **values: Any) -> None:
        """Add values to a step's meta, as in `recorder.log(loss=loss)`.

        They go to the next step once its backward pass has run, and otherwise to the last step. `step` chooses
        between those two explicitly. Logging a GPU tensor does not make training wait, as `loss.item()` would.
        """
        if graphs.is_capturing():
            return self._warn_once("recorder.log() does nothing inside a CUDA graph; call it after each replay")
        return super().log(step, **{key: _without_waiting(each) for key, each in values.items()})

    def end_step(self) -> None:
        if not graphs.is_capturing():
            super().end_step()

    def skip(self) -> None:
        """Record a step at which your own code did not call the optimizer. Its meta gets `skipped`."""
        step = self._begin_step(called=False)
        step.finishers.append(flag_as_skipped)
        self._finish_step(step)

    def _begin_step(self, called: bool, is_inside_optimizer: bool = False) -> Step:
        """`is_inside_optimizer` means that `step()` has begun and may have created state, as LBFGS does."""
        loop = self._loop
        loop.refresh()
        settings = {"called": called, "groups": loop.live.groups()}
        for key in ("grad_scale", "found_inf"):  # GradScaler sets these on a fused optimizer, which applies them itself
            if (value := getattr(loop.optimizer, key, None)) is not None:
                settings[key] = value
        self._state_watch.check(loop.live.optimizer_state(), allow_new=is_inside_optimizer)
        gradients = loop.live.gradients()
        if not loop.is_partial:
            for warning in limits.replay_warnings(loop.optimizer, loop.rules.devices, gradients):
                self._warn_once(warning)
        self._running_step = self._before_update(UpdateInputs(loop.live.state(), gradients, settings))
        return self._running_step

    def _finish_step(self, step: Step) -> None:
        self._running_step, self._loop.has_new_gradients = None, False
        self._hook_new_weights()
        step.breaks_replay = self._state_watch.saw_change
        self._state_watch = _OptimizerStateWatch(self._loop.live.optimizer_state())
        self._after_update(step, self._loop.live.state())

    def _install_hooks(self, scaler: Any) -> None:
        before, after = map(torch.compiler.disable, (self._step_pre_hook, self._step_post_hook))
        self._hooks.enter_context(compat.innermost_step_hooks(self._loop.optimizer, before, after))
        for collector in self._torch_collectors:
            collector.hook_model(self._hooks)
        self._hook_new_weights()
        if scaler is not None:
            self._hooks.enter_context(intercepting(scaler, "step", self._scaler_step))
        if torch.cuda.is_available():
            # The queue is flushed first, because no thread may wait for the GPU during a capture, as the writer does.
            self._hooks.enter_context(graphs.watching(self._queue.flush, self._state_outside_step, self._on_graph_step))

    def _hook_new_weights(self) -> None:
        for name, weight in self._loop.live.weights.items():
            if weight.requires_grad and weight.is_leaf and weight not in self._hooked_weights:
                self._hooked_weights.add(weight)
                self._hooks.enter_context(weight.register_post_accumulate_grad_hook(self._on_gradient))
                for collector in self._torch_collectors:
                    collector.hook_weight(name, weight, self._hooks)

    def _on_gradient(self, _weight: torch.Tensor) -> None:
        self._loop.has_new_gradients = True

    def _is_gradient_wanted(self, name: str) -> bool:
        if graphs.is_capturing():
            self._warn_once("backward= and rank_fingerprints= cannot see a backward pass inside a CUDA graph")
            return False
        return self._loop.is_selected(name) and self._loop.options.records_step(self.step + 1)

    def _step_pre_hook(self, _optimizer: Optimizer, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if graphs.is_capturing():
            return self._on_graph_step()
        # A subclass's `super().step()` fires the hooks again. A depth counter alone would be wrong after an exception.
        stack = [frame for frame, _ in traceback.walk_stack(inspect.currentframe().f_back)]  # type: ignore[union-attr]
        if self._step_frame in stack:
            self._nested_steps += 1
            return None
        self._step_frame, self._running_step, self._nested_steps = None, None, 0
        if compat.is_checkpoint_init_step(stack):
            return None
        self._step_frame, self._loop.rules.is_compiled = compat.step_frame(stack), compat.is_compiled_call(stack)
        if callable(closure := options.get("closure")):
            return arguments, options | {"closure": self._wrap_closure(closure)}
        if len(arguments) > 1 and callable(arguments[1]):
            return (arguments[0], self._wrap_closure(arguments[1]), *arguments[2:]), options
        self._begin_step(called=True)
        return None

    def _wrap_closure(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """With a closure, the gradients exist only after its first call. LBFGS calls it many times in a step."""
        self._state_watch.check_for_new(self._loop.live.optimizer_state())

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def record_call(loss: Any) -> Any:
            is_first = self._running_step is None
            step = self._running_step or self._begin_step(called=True, is_inside_optimizer=True)
            if self._loop.options.records_step(step.number):
                call = {"loss": shards.local(loss) if isinstance(loss, _Loss) else None}
                if not is_first:
                    call["gradients"] = self._loop.gradients_to_record(self._loop.live.gradients())
                step.closure_calls.append(capture(call, "the closure's result").value)
            return loss

        return lambda: record_call(closure())

    def _step_post_hook(self, _optimizer: Optimizer, _arguments: object, _options: object) -> None:
        if self._nested_steps:
            self._nested_steps -= 1
        elif self._step_frame:
            self._step_frame = None
            # No step is running if the optimizer was given a closure and never called it.
            self._finish_step(self._running_step or self._begin_step(called=False, is_inside_optimizer=True))

    def _scaler_step(self, step: Callable[..., Any], optimizer: Optimizer, *arguments: Any, **options: Any) -> Any:
        """After an overflow, a GradScaler does not call an unfused optimizer, so no hook fires."""
        before, result = self.step, step(optimizer, *arguments, **options)
        if self.step == before and inner_optimizer(optimizer) is self._loop.optimizer and not graphs.is_capturing():
            self.skip()
        return result

    def _state_outside_step(self) -> State | None:
        """None during a step: a graph that runs there belongs to `torch.compile`, and the hooks see its update."""
        return None if self._step_frame else self._loop.live.state()

    def _on_graph_step(self) -> None:
        self._state_watch.saw_change = True
        self._warn_once(graphs.STEP_IN_GRAPH)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=1)


class _OptimizerStateWatch:
    """Notices that the optimizer's state was loaded, cleared or changed in place, without reading any values.

    Replacing a single tensor does not count as a change, because offloading to another device does that too.
    """

    def __init__(self, states: Mapping[str, Any]) -> None:
        self.saw_change = False
        self._states = states
        self._counters = [
            (weakref.ref(each), compat.version_counter(each))
            for state in states.values()
            if isinstance(state, dict)
            for each in state.values()
            if isinstance(each, torch.Tensor) and not each.is_inference()
        ]

    def check_for_new(self, states: Mapping[str, Any]) -> None:
        """Count it as a change if a weight that had no state has one."""
        self.saw_change |= not states.keys() <= self._states.keys()

    def check(self, states: Mapping[str, Any], allow_new: bool) -> None:
        if not allow_new:
            self.check_for_new(states)
        self.saw_change |= any(states.get(name) is not state for name, state in self._states.items()) or any(
            (tensor := reference()) is not None and compat.version_counter(tensor) != counter
            for reference, counter in self._counters
        )


def _without_waiting(value: Any) -> Any:
    is_on_gpu = isinstance(value, torch.Tensor) and value.is_cuda and dense_spec(value)
    return PendingNumber(value) if is_on_gpu and value.numel() == 1 else value
