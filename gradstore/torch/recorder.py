"""Attach a recorder to a model and its optimizer. The hooks sit on the optimizer, so the model stays picklable."""

import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from gradstore.errors import InvalidInputError
from gradstore.recording.capture import Captured, PendingNumber, capture
from gradstore.recording.options import Options, keywords
from gradstore.recording.recorder import Recorder
from gradstore.recording.run import State
from gradstore.recording.writer import Step
from gradstore.runs.attachments import BACKWARD, LOCAL, LOSS_SCALE, SKIPPED, pack_backward
from gradstore.runs.ranks import Rank
from gradstore.store import Store
from gradstore.torch import shards
from gradstore.torch.backward import BackwardNorms
from gradstore.torch.device import generators, graphs, limits
from gradstore.torch.environment import EnvironmentReader
from gradstore.torch.hooks import around_update
from gradstore.torch.intercepting import intercepting
from gradstore.torch.live import Live, inner_optimizer
from gradstore.torch.local import LocalGradients
from gradstore.torch.ranks import Ranks, check_ranks, team_of, warn_if_one_of_several
from gradstore.torch.rules import TorchRules
from gradstore.torch.watch import StateWatch
from gradstore.values.pytorch import dense_spec

_Loss = torch.Tensor | np.ndarray | np.number | float | int


@dataclass(frozen=True, kw_only=True)
class TorchOptions(Options):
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
    """Record every `optimizer.step()` under `ref` until the recorder is closed; use it in a `with` block.

    Options: `codec`, `snapshot_every`, `extra`, `start_step`, `rewind`, `every`, `names`, `window` and
    `queue_bytes`. With `scaler`, a step that this GradScaler skips gets a version too. With `backward=True`, each
    gradient is also measured during the backward pass, so that `scan` can name the layer in which a NaN began.

    Under DDP and FSDP2 every rank makes this call; docs/distributed.md has `ranks`, `group` and `rank_fingerprints`.
    """
    return TorchRecorder(store, ref, model, inner_optimizer(optimizer), scaler, keywords(TorchOptions, options))


class TorchRecorder(Recorder):
    """What `record` returns."""

    _rules: TorchRules

    def __init__(
        self, store: Store, ref: str, model: nn.Module, optimizer: Optimizer, scaler: Any, options: TorchOptions
    ) -> None:
        if scaler is not None and not all(hasattr(scaler, each) for each in ("step", "get_scale", "is_enabled")):
            raise InvalidInputError(f"scaler must be a GradScaler, not {scaler!r:.80}")
        team = team_of(model, options.ranks, options.group)
        if not team and options.ranks == "auto":
            warn_if_one_of_several(ref)
        self._model, self._optimizer, self._live = model, optimizer, Live(model, optimizer)
        self._outermost: FrameType | None = None
        self._nested = 0
        self._moments, self._is_break = StateWatch(self._live.moments()), False
        self._calls: list[dict[str, Any]] = []
        self._has_begun = self._saw_backward = False
        self._found_inf: PendingNumber | None = None
        self._environment_reader = EnvironmentReader(optimizer)
        self._warned: set[str] = set()
        self._scaler, self._backward = scaler, BackwardNorms() if options.backward else None
        self._local = LocalGradients(self._is_measured) if options.rank_fingerprints else None
        self._is_replayable = not options.is_partial
        rules = TorchRules(optimizer, self._live.devices())
        rules.devices = self._live.trained_devices()
        super().__init__(store, ref, self._live.state(), rules, options, team and team.rank(ref))

        self._hooks = hooks = ExitStack()
        hooks.enter_context(around_update(optimizer, self._before_step, self._after_step))
        if self._local:
            hooks.enter_context(self._local.attached(self._live))
        self._hooked: set[torch.Tensor] = set()
        self._hook_weights()
        if scaler is not None:
            hooks.enter_context(intercepting(scaler, "step", self._scaler_step))
        if torch.cuda.is_available():
            # While a graph is captured, CUDA forbids all threads to wait for the device, as the writer does.
            hooks.enter_context(graphs.watching(self._queue.flush, self._state_between_steps, self._after_graph_step))

    def log(self, step: int | None = None, **values: Any) -> None:
        """Add to a step's meta: the coming step's once its backward pass has run, and otherwise the last one's.

        A value may be a tensor on the GPU. Unlike `loss.item()`, that does not make training wait.
        """
        if graphs.is_capturing():
            return self._warn_once("recorder.log() does nothing inside a CUDA graph; call it after each replay")
        return super().log(step, **{key: _without_waiting(each) for key, each in values.items()})

    def end_step(self) -> None:
        """Say that the loop's iteration ends here, so that the next starts from the extras and generators of now."""
        if not graphs.is_capturing():
            super().end_step()

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=1)

    def _state_between_steps(self) -> State | None:
        """None inside a step, where a graph is `torch.compile`'s and the hooks see its update."""
        return None if self._outermost else self._live.state()

    def _after_graph_step(self) -> None:
        self._is_break = True
        self._warn_once(graphs.STEP_IN_GRAPH)

    def skip(self) -> None:
        """Count a step at which the trainer left the optimizer out."""
        self._begin_now(called=False)
        self._end_now(skipped=True)

    def _scaler_step(self, step: Callable[..., Any], optimizer: Optimizer, *arguments: Any, **options: Any) -> Any:
        """On an overflow a GradScaler never calls the optimizer."""
        before, result = self.step, step(optimizer, *arguments, **options)
        if self.step == before and inner_optimizer(optimizer) is self._optimizer and not graphs.is_capturing():
            self.skip()
        return result

    def _hook_weights(self) -> None:
        """Again at each step, for those that have been added or unfrozen since."""
        for name, weight in self._live.weights.items():
            if weight.requires_grad and weight.is_leaf and weight not in self._hooked:
                self._hooked.add(weight)
                self._hooks.enter_context(weight.register_post_accumulate_grad_hook(partial(self._note_backward, name)))
                if self._local:
                    self._local.hook(name, weight)

    def _is_measured(self, name: str) -> bool:
        if graphs.is_capturing():
            self._warn_once("backward= and rank_fingerprints= cannot see a backward pass inside a CUDA graph")
            return False
        return self._changes.is_chosen(name) and self._is_recorded(self.step + 1)

    def _note_backward(self, name: str, weight: torch.Tensor) -> None:
        self._saw_backward = True
        if self._backward and self._is_measured(name):
            self._backward.note(name, shards.local(weight.grad))

    def _before_step(self, _optimizer: Optimizer, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if graphs.is_capturing():
            return self._after_graph_step()
        # A subclass's `super().step()` fires the hooks again. A count alone would go wrong after an exception.
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
        if self._outermost in frames:
            self._nested += 1
            return None
        callers = {each.f_code.co_name for each in frames}
        self._outermost, self._calls, self._has_begun, self._nested = None, [], False, 0
        if "_init_optim_state" in callers:  # torch.distributed.checkpoint makes a step at rate 0, to get a state
            return None
        self._outermost = next(each for each in frames if not each.f_globals.get("__name__", "").startswith("torch._"))
        self._rules.is_compiled = any(map(_is_compiled_call, frames))
        if callable(closure := options.get("closure")):
            return arguments, options | {"closure": self._watching(closure)}
        if len(arguments) > 1 and callable(arguments[1]):
            return (arguments[0], self._watching(arguments[1]), *arguments[2:]), options
        self._begin_now(called=True)
        return None

    def _watching(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """The gradients exist only once the closure has run, and LBFGS runs it many times."""
        self._is_break |= self._moments.has_grown(self._live.moments())

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def note(loss: Any) -> Any:
            call = {"loss": shards.local(loss) if isinstance(loss, _Loss) else None}
            if not self._has_begun:
                self._begin_now(called=True, is_under_way=True)
            elif self._current:
                call["gradients"] = self._kept(self._live.gradients())
            if self._current:
                self._calls.append(capture(call, "what the closure gave").value)
            return loss

        return lambda: note(closure())

    def _after_step(self, _optimizer: Optimizer, _arguments: object, _options: object) -> None:
        if self._nested:
            self._nested -= 1
        elif self._outermost:
            self._outermost = None
            if not self._has_begun:  # it never called its closure
                self._begin_now(called=False, is_under_way=True)
            self._end_now(skipped=False)

    def _begin_now(self, called: bool, is_under_way: bool = False) -> None:
        """A step that `is_under_way` may itself have begun a state, as LBFGS does before it calls its closure."""
        self._live = live = self._look()
        settings = {"called": called, "groups": live.groups()}
        # A fused optimizer gets these from GradScaler, and unscales or skips by itself.
        settings |= {
            key: value
            for key in ("grad_scale", "found_inf")
            if (value := getattr(self._optimizer, key, None)) is not None
        }
        self._found_inf = PendingNumber(settings["found_inf"]) if "found_inf" in settings else None
        moments = live.moments()
        self._is_break |= self._moments.has_changed(moments) or (not is_under_way and self._moments.has_grown(moments))
        gradients, self._rules.devices = live.gradients(), live.trained_devices()
        for limit in limits.of_replay(self._optimizer, self._rules.devices, gradients) if self._is_replayable else ():
            self._warn_once(limit)
        self._begin(live.state(), gradients, settings)
        self._has_begun = True

    def _end_now(self, skipped: bool) -> None:
        calls, self._calls, self._saw_backward = self._calls, [], False
        self._hook_weights()
        self._add_measures()
        moments, found_inf = self._live.moments(), self._found_inf

        def was_skipped() -> bool:
            """A fused optimizer decides that on its device, and this waits for it."""
            return skipped or bool(found_inf and found_inf.item())

        if self._current:
            self._current.finishers.append(lambda step: step.meta.update({SKIPPED: True} if was_skipped() else {}))
        # If its first step overflows, fused SGD goes on from uninitialised memory.
        is_break = self._is_break or (found_inf is not None and self._moments.has_grown(moments) and was_skipped())
        self._is_break, self._moments = False, StateWatch(moments)
        self._end(self._live.state(), calls, is_break)

    def _add_measures(self) -> None:
        norms, passes = self._backward and self._backward.take(), self._local and self._local.take()
        if not self._current:
            return
        if (scale := self._loss_scale()) is not None:
            self._current.meta[LOSS_SCALE] = scale

        def attach(step: Step) -> None:
            if norms:
                step.attach(BACKWARD, Captured(pack_backward(norms((scale and scale.item()) or 1.0)), 0))
            if passes:
                step.attach(LOCAL, Captured([{name: read() for name, read in each.items()} for each in passes], 0))

        self._current.finishers.append(attach)

    def _loss_scale(self) -> PendingNumber | None:
        if self._scaler is None or not self._scaler.is_enabled():
            return None
        if gpu := next((each for each in self._rules.devices if each.type == "cuda"), None):  # `get_scale` would wait
            return PendingNumber(self._scaler.scale(torch.ones((), dtype=torch.float32, device=gpu)))
        return PendingNumber(np.float64(self._scaler.get_scale()).reshape(1))

    def _look(self) -> Live:
        return Live(self._model, self._optimizer, self._live)

    def _rank_now(self) -> Rank | None:
        if not self._rank or not self._live.sharded:
            return self._rank
        tensors, moments = self._live.weights | self._live.buffers, self._live.moments().values()
        return replace(
            self._rank,
            shards={name: shards.shard_of(each, name) for name, each in tensors.items() if shards.is_dtensor(each)},
            sharded_state=tuple(sorted({key for state in moments for key in state if shards.is_dtensor(state[key])})),
        )

    def _environment(self) -> dict[str, Any]:
        return self._environment_reader.read(self._live)

    def _random_state(self) -> dict[str, Any]:
        return super()._random_state() | generators.read(set(self._live.devices().values()))

    def _next_settings(self) -> Any:
        return {"groups": self._look().groups()}

    def _edits_now(self) -> dict[str, Any]:
        return self._changes.edits(self._look().state())

    def _is_update_near(self) -> bool:
        return self._saw_backward

    def _detach(self) -> None:
        self._hooks.close()


def _is_compiled_call(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "torch._dynamo.eval_frame" and "callback" in frame.f_code.co_freevars


def _without_waiting(value: Any) -> Any:
    is_on_gpu = isinstance(value, torch.Tensor) and value.is_cuda and dense_spec(value)
    return PendingNumber(value) if is_on_gpu and value.numel() == 1 else value
