"""Drive the recorder from an optimizer's step hooks. No hook is stored on the model, so it stays picklable."""

import inspect
import os
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from gradstore.errors import InvalidInputError
from gradstore.recording.capture import PendingNumber, capture
from gradstore.recording.collectors import standard_collectors
from gradstore.recording.loop import UpdateInputs
from gradstore.recording.options import Options, parse_options
from gradstore.recording.recorder import Recorder
from gradstore.recording.run import State
from gradstore.recording.step import Step
from gradstore.runs.attachments import ARGUMENTS
from gradstore.store import Store
from gradstore.torch import compat, shards, stepping, switches
from gradstore.torch.collectors.backward_norms import BackwardNorms
from gradstore.torch.collectors.grad_scaling import GradScaling, flag_as_skipped
from gradstore.torch.collectors.local_gradients import LocalGradients
from gradstore.torch.collectors.observations import Observations
from gradstore.torch.collectors.rank import RankInfo
from gradstore.torch.collectors.tape import TapeCollector
from gradstore.torch.collectors.wrappers import WrapperCounters, counters_of
from gradstore.torch.device import graphs, limits
from gradstore.torch.intercepting import intercepting
from gradstore.torch.live import GradientSource, LiveModel
from gradstore.torch.loop import TorchCollector, TorchLoop
from gradstore.torch.observing.observer import Observer
from gradstore.torch.optimizers import (
    inner_optimizer,
    optimizer_list,
    weights_of,
    wrappers_of,
)
from gradstore.torch.ranks import Ranks, check_ranks, find_membership, warn_if_distributed
from gradstore.torch.tape.tracing import Tracer
from gradstore.values.pytorch import dense_spec

_Loss = torch.Tensor | np.ndarray | np.number | float | int


@dataclass(frozen=True, kw_only=True)
class TorchOptions(Options):
    """Options for `gradstore.torch.record()`."""

    gradients: GradientSource = None
    backward: bool = False
    inputs: bool = True
    modules: bool = False
    ranks: Ranks = "auto"
    group: Any = None
    rank_fingerprints: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ranks(self.ranks)
        if not (isinstance(self.gradients, str | None) or callable(self.gradients)):
            raise InvalidInputError(f"gradients must be an attribute's name or a function, not {self.gradients!r:.80}")
        for name in ("backward", "inputs", "modules", "rank_fingerprints"):
            if not isinstance(value := getattr(self, name), bool):
                raise InvalidInputError(f"{name} must be True or False, not {value!r}")

    def new_observer(self) -> Observer:
        return Observer(self.inputs, self.modules, self.is_tape)

    def new_tracer(self, observer: Observer) -> Tracer:
        return Tracer(observer)


def record(
    store: Store,
    ref: str,
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    scaler: Any = None,
    **options: Any,
) -> "TorchRecorder":
    """Record every `optimizer.step()` under `ref`, until the returned recorder is closed.

    With a list of optimizers, one step has an update of each. `scaler` is the loop's GradScaler, so that a step which
    it skips gets a version too. The options are `codec`, `fallback`, `snapshot_every`, `extra`, `gradients`,
    `backward`, `inputs`, `modules`, `start_step`, `rewind`, `resume`, `every`, `names`, `window`, `max_bytes`,
    `push_to`, `on_error`, `queue_bytes`, `queue_seconds` and `check_bytes`; see docs/recording.md, and docs/tape.md
    for `codec="tape"`. Under DDP and FSDP2 every rank makes this call; docs/distributed.md explains `ranks`, `group`
    and `rank_fingerprints`.
    An existing `ref` is resumed; ConflictError is raised if its last step has another state.

        with record(store, "run", model, optimizer, extra={"scheduler": scheduler}):
            train(model, optimizer, scheduler)
    """
    return TorchRecorder(store, ref, model, optimizer, scaler, parse_options(TorchOptions, options))


@dataclass
class _RunningUpdate:
    """One call of `optimizer.step()`, from its pre-hook to its post-hook."""

    number: int
    """The optimizer's position in the list."""
    frame: FrameType | None = None
    arguments: dict[str, Any] | None = None
    """The arguments of `step`, if it got any besides a closure."""
    optimizer_state: dict[str, Any] | None = None
    """With a closure: the state from before `step` began, since LBFGS and others change it before they call that."""
    step: Step | None = None
    nested_calls: int = 0


class TorchRecorder(Recorder):
    """The recorder that `gradstore.torch.record` returns."""

    _loop: TorchLoop
    _counts_each_update = False
    """Whether each update of several optimizers is a step of its own, as in Lightning."""

    def __init__(
        self, store: Store, ref: str, model: nn.Module, given: Any, scaler: Any, options: TorchOptions
    ) -> None:
        """`given` is the user's optimizer, or a list of them."""
        optimizers = optimizer_list(given)
        if scaler is not None and not all(hasattr(scaler, each) for each in ("step", "get_scale", "is_enabled")):
            raise InvalidInputError(f"scaler must be a GradScaler, not {scaler!r:.80}")
        membership = find_membership(model, options.ranks, options.group)
        if not membership and options.ranks == "auto":
            warn_if_distributed(ref)
        if options.is_tape and membership:
            options.warn(
                "a run of several ranks cannot be taped, because a tape cannot see how DDP and FSDP exchange "
                f"gradients. It is kept with fallback={options.fallback!r:.80}"
            )
            options = replace(options, codec=options.fallback, fallback="lossless")
        loop = TorchLoop(model, optimizers, options, membership and membership.rank(ref), options.gradients)
        self._torch_collectors: list[TorchCollector] = [scaling := GradScaling(loop, scaler), RankInfo(loop)]
        self._torch_collectors.append(WrapperCounters([each for each in wrappers_of(given) if counters_of(each)]))
        if options.backward:
            self._torch_collectors.append(BackwardNorms(loop, self._is_gradient_wanted, scaling))
        if options.rank_fingerprints:
            self._torch_collectors.append(LocalGradients(loop, self._is_gradient_wanted))
        self._order = stepping.StepOrder()
        self._running: _RunningUpdate | None = None
        self._update_count = 0
        self._hooked_weights: set[torch.Tensor] = set()
        self._hooked_model: LiveModel | None = None
        self._optimizer_hooks = ExitStack()
        observer = options.new_observer()
        if options.inputs or options.modules or options.is_tape:
            self._torch_collectors.append(Observations(loop, observer, lambda: options.records_step(self.step + 1)))
        tape = [TapeCollector(loop, partial(options.new_tracer, observer))] if options.is_tape else []
        super().__init__(store, ref, loop.state(), loop, [*standard_collectors(loop, *tape), *self._torch_collectors])
        self._torch_collectors[:0] = tape  # tracing must pause before the others act
        self._install_hooks(scaler)

    def _trained_names(self, state: State) -> list[str]:
        return [
            name for name, each in self._loop.live.weights.items() if each.requires_grad and name in state["weights"]
        ]

    def log(self, step: int | None = None, **values: Any) -> None:
        """Add values to a step's meta, as in `recorder.log(loss=loss)`.

        They go to the next step once its backward pass has run, and otherwise to the last step. `step` chooses
        between those two explicitly. Logging a GPU tensor does not make training wait, as `loss.item()` would.
        """
        if graphs.is_capturing():
            return self._loop.warn("recorder.log() does nothing inside a CUDA graph; call it after each replay")
        return super().log(step, **{key: _without_waiting(each) for key, each in values.items()})

    def end_step(self) -> None:
        if not graphs.is_capturing():
            super().end_step()

    def skip(self) -> None:
        """Record a step at which your own code did not call the optimizer. Its meta gets `skipped`."""
        self._order.end_step()
        self._skip(range(1 if self._counts_each_update else len(self._loop.optimizers)))

    def _skip(self, numbers: Sequence[int]) -> None:
        for number in self._order.sorted(numbers):
            step = self._begin_update(_RunningUpdate(number), called=False)
            step.finishers.append(flag_as_skipped)
            self._finish_update(step)

    def _begin_update(self, update: _RunningUpdate, called: bool) -> Step:
        if self._counts_each_update or not self._logs.has_open_step:
            self._order.end_step()
        continues = self._order.continues_step(update.number)
        for collector in self._torch_collectors:
            collector.enter_update()
        update.step = step = self._before_update(lambda: self._read_inputs(update, called), continues)
        if update.arguments and called:
            with self._collecting(step):
                described = self._loop.described(update.arguments, "an argument of step()")
                step.attach_to_call(ARGUMENTS, capture(described, "the arguments of step()"))
        return step

    def _read_inputs(self, update: _RunningUpdate, called: bool) -> UpdateInputs:
        loop = self._loop
        loop.refresh()
        optimizer, gradients = loop.optimizers[update.number], loop.gradients([update.number])
        settings = {"called": called, "groups": loop.live.optimizers[update.number].stored_groups()}
        for key in ("grad_scale", "found_inf"):  # GradScaler sets these on a fused optimizer, which applies them itself
            if (value := getattr(optimizer, key, None)) is not None:
                settings[key] = value
        if len(loop.optimizers) > 1:
            settings["optimizer"] = update.number
            weights = [weight for each in loop.optimizers for weight in weights_of(each)]
            if len(set(map(id, weights))) < len(weights):  # the step's gradients may then be another optimizer's
                settings["gradients"] = {"params": "\0".join(gradients)}
        loop.autocast[update.number] = switches.read_autocast({each.type for each in loop.rules.devices})
        if not loop.is_partial:
            for warning in limits.replay_warnings(optimizer, loop.rules.devices, gradients):
                loop.is_known_inexact = True
                loop.warn(warning)
        return UpdateInputs(loop.state(update.optimizer_state if called else None), gradients, settings)

    def _finish_update(self, step: Step) -> None:
        self._loop.has_new_gradients = False
        self._update_count += 1
        self._hook_new_weights()
        self._after_update(step, self._loop.state)
        for collector in self._torch_collectors:
            collector.leave_update()

    def _install_hooks(self, scaler: Any) -> None:
        self._hooks.enter_context(self._optimizer_hooks)
        self._hook_optimizers()
        self._hooks.enter_context(stepping.listening(self._on_any_optimizer))
        for collector in self._torch_collectors:
            collector.hook_model(self._hooks)
        self._hook_new_weights()
        if scaler is not None:
            self._hooks.enter_context(intercepting(scaler, "step", self._scaler_step))
        if torch.cuda.is_available():
            # The queue is flushed first, because no thread may wait for the GPU during a capture, as the writer does.
            self._hooks.enter_context(graphs.watching(self._queue.flush, self._state_outside_step, self._on_graph_step))

    def _hook_optimizers(self) -> None:
        self._optimizer_hooks.close()
        before, after = map(torch.compiler.disable, (self._step_pre_hook, self._step_post_hook))
        for optimizer in self._loop.optimizers:
            self._optimizer_hooks.enter_context(stepping.hooked(optimizer, before, after))

    def _hook_new_weights(self) -> None:
        if self._hooked_model is self._loop.live:
            return
        self._hooked_model = self._loop.live
        for name, weight in self._loop.live.weights.items():
            if not is_lazy(weight) and weight.requires_grad and weight.is_leaf and weight not in self._hooked_weights:
                self._hooked_weights.add(weight)
                self._hooks.enter_context(weight.register_post_accumulate_grad_hook(self._on_gradient))
                for collector in self._torch_collectors:
                    collector.hook_weight(name, weight, self._hooks)

    def _on_gradient(self, _weight: torch.Tensor) -> None:
        self._loop.has_new_gradients = True

    def _is_gradient_wanted(self, name: str) -> bool:
        if graphs.is_capturing():
            self._loop.warn("backward= and rank_fingerprints= cannot see a backward pass inside a CUDA graph")
            return False
        return self._loop.is_selected(name) and self._loop.options.records_step(self.step + 1)

    def _number_of(self, optimizer: Any) -> int | None:
        with suppress(InvalidInputError):
            optimizer = inner_optimizer(optimizer)
        return next((number for number, each in enumerate(self._loop.optimizers) if each is optimizer), None)

    def _is_inside_update(self) -> bool:
        """The stack decides, because a counter would be wrong after an exception in `step`."""
        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        return self._running is not None and any(frame is self._running.frame for frame in frames)

    def _on_any_optimizer(self, optimizer: Any) -> None:
        if self._number_of(optimizer) is None and not self._is_inside_update():
            names = self._loop.live.names
            if stepped := [names[id(each)] for each in weights_of(optimizer) if id(each) in names]:
                self._on_unnamed_optimizer(optimizer, stepped[0])

    def _on_unnamed_optimizer(self, optimizer: Any, weight: str) -> None:
        self._loop.warn(
            f"{type(optimizer).__name__} steps {weight!r}, but record() was not given that optimizer. Its gradients "
            "and state are not recorded, and its updates count as edits. Pass all optimizers in a list or, if one "
            "only calls another, as SAM does, pass just the inner one",
            key="unnamed optimizer",
        )

    def _step_pre_hook(self, optimizer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if self._process_id != os.getpid():  # a forked child has inherited the hooks
            return None
        if graphs.is_capturing():
            return self._on_graph_step()
        if self._running and self._is_inside_update():  # a subclass's `super().step()` fires the hooks again
            self._running.nested_calls += 1
            return None
        self._running = None
        stack = [frame for frame, _ in traceback.walk_stack(inspect.currentframe().f_back)]  # type: ignore[union-attr]
        if compat.is_checkpoint_init_step(stack) or (number := self._number_of(optimizer)) is None:
            return None
        self._loop.rules.is_compiled = compat.is_compiled_call(stack)
        update = self._running = _RunningUpdate(number, compat.step_frame(stack))
        positional, keywords = list(arguments[1:]), dict(options)
        holder, key = (keywords, "closure") if "closure" in keywords or not positional else (positional, 0)
        closure = holder[key] if positional or "closure" in keywords else None  # type: ignore[index]
        if callable(closure):
            holder[key] = None  # type: ignore[index]
        if any(each is not None for each in (*positional, *keywords.values())):
            update.arguments = {"positional": list(positional), "keywords": dict(keywords)}
        if not callable(closure):
            self._begin_update(update, called=True)
            return None
        holder[key] = self._wrap_closure(update, closure)  # type: ignore[index]
        return (arguments[0], *positional), keywords

    def _wrap_closure(self, update: _RunningUpdate, closure: Callable[[], Any]) -> Callable[[], Any]:
        """With a closure, the gradients exist only after its first call. LBFGS calls it many times in a step."""
        loop = self._loop

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def read_optimizer_state() -> dict[str, Any] | None:
            if update.step or loop.is_partial:
                return None
            with suppress(Exception):  # `_read_inputs` meets the same error, and warns of it
                return {name: copy(each) for name, each in loop.optimizer_state().items()}
            return None

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def record_call(state_before: Any, loss: Any) -> Any:
            is_first = update.step is None
            if not _is_same_tree(state_before, read_optimizer_state()):  # the closure has changed the optimizer
                update.optimizer_state = None
            step = update.step or self._begin_update(update, called=True)
            if loop.options.records_step(step.number):
                with self._collecting(step):
                    call = {"loss": shards.local(loss) if isinstance(loss, _Loss) else None}
                    if not is_first:
                        call["gradients"] = loop.gradients_to_record(loop.gradients([update.number]))
                    step.closure_calls.append(capture(call, "the closure's result").value)
            return loss

        update.optimizer_state = read_optimizer_state()
        return lambda: record_call(read_optimizer_state(), closure())

    def _step_post_hook(self, _optimizer: Any, _arguments: object, _options: object) -> None:
        if (update := self._running) and update.nested_calls:
            update.nested_calls -= 1
        elif update:
            self._running = None
            # The update has no step yet if the optimizer was given a closure and never called it.
            self._finish_update(update.step or self._begin_update(update, called=False))

    def _scaler_step(self, step: Callable[..., Any], optimizer: Any, *arguments: Any, **options: Any) -> Any:
        """After an overflow, a GradScaler does not call an unfused optimizer, so no hook fires."""
        before, result = self._update_count, step(optimizer, *arguments, **options)
        number = self._number_of(optimizer)
        is_skipped = self._update_count == before
        if is_skipped and number is not None and self._process_id == os.getpid() and not graphs.is_capturing():
            self._skip([number])
        return result

    def _state_outside_step(self) -> State | None:
        """None during a step: a graph that runs there belongs to `torch.compile`, and the hooks see its update."""
        return None if self._running else self._loop.state()

    def _on_graph_step(self) -> None:
        self._has_lost_step = True
        self._loop.warn(graphs.STEP_IN_GRAPH)


def _is_same_tree(a: Any, b: Any) -> bool:
    """Whether two descriptions have the same scalars and the very same tensors."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_is_same_tree(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_is_same_tree, a, b))
    return a is b or (isinstance(a, int | float | str) and type(a) is type(b) and a == b)


def _without_waiting(value: Any) -> Any:
    is_on_gpu = isinstance(value, torch.Tensor) and value.is_cuda and dense_spec(value)
    return PendingNumber(value) if is_on_gpu and value.numel() == 1 else value
