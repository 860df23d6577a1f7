"""Collect a tape in place of the gradients' values, if the tape can be trusted to give those values back."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from gradstore.errors import InvalidInputError
from gradstore.recording.capture import Captured, duplicate
from gradstore.recording.entry_digests import digest_entries
from gradstore.recording.loop import UpdateInputs
from gradstore.recording.run import State
from gradstore.recording.step import Step
from gradstore.runs.attachments import EDITS, TAPE, TAPE_SHARED, UNSELECTED_EDITS, numbered
from gradstore.runtime.text import size
from gradstore.torch import switches
from gradstore.torch.device.measuring import measure
from gradstore.torch.device.placement import CPU
from gradstore.torch.loop import TorchCollector, TorchLoop
from gradstore.torch.optimizers import weights_of
from gradstore.torch.tape import interpreter
from gradstore.torch.tape.parsing import parse
from gradstore.torch.tape.trace import Call, Input
from gradstore.torch.tape.tracing import Tracer
from gradstore.torch.tape.views import is_dense, is_exposed
from gradstore.torch.tape.writing import TapeWriter

MAX_FAILURES = 3
"""After this many steps in a row without a tape, tracing stops until the next snapshot."""
SMALL_INPUT_BYTES = 16 << 20
"""Above this, a step whose inputs are larger than its gradients is not worth taping."""

_UNTRACKED = "the gradient is sparse, kept accumulating across optimizer.step(), or came from NumPy or another thread"


class TapeCollector(TorchCollector):
    """Attaches a step's tape. It must run after the collectors of edits, and before `Gradients`."""

    def __init__(self, loop: TorchLoop, new_tracer: Callable[[], Tracer]) -> None:
        """`new_tracer` may return one that is on already, and has seen the first backward pass."""
        self.loop, self._new_tracer = loop, new_tracer
        self._checked: set[Hashable] = set()
        self._last_inputs: set[Input] = set()
        self._later_gradients: dict[str, torch.Tensor] = {}  # computed by a tape, for a later update of the step
        self._failures = self._oversized = 0
        self._follows_snapshot = True
        self._conditions: dict[int, object] = {}  # of the last tape of each update of a step
        self._checks_every_step = self._has_unchecked_tape = False
        self._last_failure = self._last_lossy = -1  # step numbers

    def hook_model(self, hooks: ExitStack) -> None:
        self._tracer = self._new_tracer()
        hooks.callback(self._tracer.close)
        if not self._tracer.is_on:
            self.leave_update()

    def enter_update(self) -> None:
        self._tracer.pause(briefly=True)

    def leave_update(self) -> None:
        is_tracing = self._failures < MAX_FAILURES
        self._tracer.begin(self.loop.live.weights.values() if is_tracing else (), self._later_gradients.values())
        self._tracer.resume()
        if not is_tracing:
            self._tracer.pause()

    def before_update(self, step: Step, inputs: UpdateInputs) -> None:
        earlier, self._later_gradients = self._later_gradients if step.call else {}, {}
        gradients = self.loop.gradients_to_record(inputs.gradients)
        gradients = {name: each for name, each in gradients.items() if name not in step.gradients}
        if not gradients or self._failures >= MAX_FAILURES:
            return
        try:
            self._attach_tape(step, inputs.state, gradients, earlier)
            self._failures = 0
        except Warning:  # the user has asked for warnings to be errors
            raise
        except Exception as error:
            self._failures, self._last_failure = self._failures + (self._last_failure != step.number), step.number
            self._warn_of_fallback(f"step {step.number}", str(error) or type(error).__name__)
        # If the fallback loses bits, the next tape has no weights to start from, unless this step has a snapshot.
        if not all(self.loop.options.keeps_exactly(name) for name in gradients if name not in step.taped):
            if self._last_lossy == step.number - 1:
                self._failures = MAX_FAILURES
            else:
                step.breaks_replay = True
            self._last_lossy = step.number

    def record_state(self, step: Step, state: State) -> None:
        if step.is_snapshot:
            self._follows_snapshot = True
            if self._failures >= MAX_FAILURES:
                self._failures, self._oversized, self._last_lossy = MAX_FAILURES - 1, 0, step.number

    def _warn_of_fallback(self, what: str, cause: str) -> None:
        fallback = self.loop.options.fallback
        message = f"{what} cannot be taped: {cause}. Whatever cannot be taped is kept with fallback={fallback!r:.80}"
        self.loop.warn(message, key=cause[:16])  # once for each kind of cause

    def _attach_tape(self, step: Step, state: State, gradients: dict[str, Any], earlier: dict[str, Any]) -> None:
        """Raises an error, whose message is the cause, if the step cannot be taped."""
        loop, tracer = self.loop, self._tracer
        if obstacle := tracer.obstacle or _obstacle_in(loop):
            raise InvalidInputError(obstacle)
        others = range(len(loop.optimizers) if len(loop.optimizers) > 1 else 0)
        later = {name: each for name, each in loop.gradients(others).items() if name not in step.gradients}
        trace = self._tracer.trace_to(later | gradients)
        if obstacle := _obstacle_on_gpu(trace.calls):
            raise InvalidInputError(obstacle)
        if missing := [name for name in gradients if name not in trace.outputs]:
            cause = tracer.left_out or _UNTRACKED
            if len(missing) == len(gradients):
                raise InvalidInputError(cause)
            self._warn_of_fallback(f"the gradient of {missing[0]!r}", cause)
        if tracer.rounds_differently:
            loop.warn(
                f"while it is taped, PyTorch may round {tracer.rounds_differently} or its gradient differently, so the "
                "last bits of this run may differ from those of a run without a tape"
            )

        # The tape of a snapshot step brings its own weights, so that the steps before a snapshot can always expire.
        is_standalone = step.is_snapshot or step.breaks_replay or step.number % loop.options.snapshot_every == 0
        weights = {name: each for name, each in state["weights"].items() if is_dense(each)}
        weights = self._unchanged_by_step(weights, gradients) if is_standalone else weights
        earlier = {name: each for name, each in earlier.items() if not is_exposed(each)}
        tape = TapeWriter(trace, weights, earlier, self._tracer.inputs, self._last_inputs.__contains__)
        inputs = {*tape.inputs.values(), *tape.shared.values()}
        new_bytes, self._last_inputs = sum(each.nbytes for each in inputs - self._last_inputs), inputs
        if not is_standalone:
            self._check_size(new_bytes, sum(each.nbytes for each in gradients.values() if is_dense(each)))
        live = {name: (later | gradients)[name] for name in trace.outputs}
        signatures = set(map(_signature, trace.calls))
        is_new = self._is_suspect(step, weights) or tape.is_suspect or not signatures <= self._checked
        if is_new or is_standalone or self._follows_snapshot or self._checks_every_step:
            self._check(step, tape, weights, live, is_new)
            self._checked |= signatures
            self._follows_snapshot = False
        else:
            self._has_unchecked_tape = True

        step.taped.update(names := [name for name in gradients if name in live])
        own = {"constants": tape.constants, "inputs": _captured(tape.inputs), "standalone": bool(is_standalone)}
        shared = {"program": tape.program, "inputs": _captured(tape.shared), "gradients": "\0".join(names)}
        step.attach_to_call(TAPE, Captured(own, new_bytes))
        step.attach_to_call(TAPE_SHARED, Captured(shared))
        self._later_gradients = {name: each for name, each in live.items() if name not in gradients}

    def _unchanged_by_step(self, weights: dict[str, Any], gradients: Mapping[str, Any]) -> dict[str, Any]:
        """The frozen weights, which the step's own snapshot has. Between several updates the loop may edit any."""
        first, *more = self.loop.optimizers
        trained = {id(each) for each in weights_of(first) if each.requires_grad}
        return (
            {} if more else {n: each for n, each in weights.items() if id(each) not in trained and n not in gradients}
        )

    def _check_size(self, new_bytes: int, gradient_bytes: int) -> None:
        """One large tape is accepted, because an input such as a teacher's weights is new only once."""
        self._oversized = self._oversized + 1 if new_bytes > max(gradient_bytes, SMALL_INPUT_BYTES) else 0
        if self._oversized > 1:
            cause = f"its inputs take {size(new_bytes)}, and its gradients only {size(gradient_bytes)}"
            raise InvalidInputError("; ".join(filter(None, [cause, self._tracer.left_out])))

    def _is_suspect(self, step: Step, weights: dict[str, Any]) -> bool:
        """Whether the step may have done something that earlier checks have not covered, apart from its calls."""
        tracer, edits = self._tracer, (step.attachments.get(numbered(n, step.call)) for n in (EDITS, UNSELECTED_EDITS))
        edited = [weights[name].untyped_storage() for each in edits if each for name in each.value if name in weights]
        has_unseen_edit = any(id(each) not in tracer.tracks.written_weights for each in edited)
        exposed_weights = [name for name, each in weights.items() if is_exposed(each)]
        conditions = switches.read_for_kernels(), tracer.flags, exposed_weights
        before, self._conditions[step.call] = self._conditions.get(step.call), conditions
        return tracer.tracks.is_exposed or tracer.has_run_compiled_code or has_unseen_edit or before != conditions

    def _check(self, step: Step, tape: TapeWriter, weights: dict[str, Any], live: dict[str, Any], is_new: bool) -> None:
        """Replay the tape from its stored form, as a reader will, and compare the bits."""
        inputs = duplicate(_captured(tape.inputs | tape.shared), "torch")
        sources = {"weight": dict(weights), "input": inputs, "gradient": tape.gradients}
        replayed = interpreter.run(parse(tape.program.tobytes(), tape.constants.tobytes()), sources)
        expected = digest_entries(live, measure)
        if not (wrong := digest_entries(replayed, measure, expected.uses_blake3).changed(expected)):
            return
        if self._tracer.tracks.is_exposed or tape.is_suspect:
            raise InvalidInputError(f"a tensor is written through NumPy, so a replay gives a different {wrong[0]!r}")
        cause = (
            f"a replay gives a different {wrong[0]!r}, so a kernel is not deterministic, a backend flag changes "
            "within the step, or a tensor is written outside PyTorch's operators, as by a C++ extension or ctc_loss"
        )
        self._checks_every_step = True
        if self._has_unchecked_tape and not is_new:
            step.breaks_replay |= not self._follows_snapshot
            doubt = f"the unchecked tapes before step {step.number} may be wrong too; `audit` finds the first that is"
            self.loop.warn(doubt, key="unchecked tapes")
        raise InvalidInputError(cause)


def _obstacle_in(loop: TorchLoop) -> str | None:
    if loop.is_partial:
        return "names= leaves out a gradient, so the weights that a tape starts from cannot be restored"
    if loop.is_known_inexact:
        return "its update cannot be replayed, so the weights that a tape starts from cannot be restored"
    return None


def _obstacle_on_gpu(calls: list[Call]) -> str | None:
    """Why the GPU operators in `calls` cannot be taped, if they cannot. A trial replay could match by chance."""
    on_gpu = {call.operator for call in calls for each in call.results if each and each.slot.device != CPU}
    if on_gpu and torch.get_deterministic_debug_mode() != 2:
        return "on a GPU a backward pass is reproducible only under torch.use_deterministic_algorithms(True)"
    if any("convolution" in each.name for each in on_gpu) and torch.backends.cudnn.benchmark:
        return "with torch.backends.cudnn.benchmark = True, another process may choose other convolution algorithms"
    return None


def _signature(call: Call) -> Hashable:
    """What makes a call new: its operator, the operators that made its arguments, and its results' dtypes and ranks."""
    results = [(each.view.dtype, len(each.view.shape)) for each in call.results if each]
    return call.operator, *(each.operator for each in call.needs), *results


def _captured(inputs: Mapping[str, Input]) -> dict[str, Any]:
    return {key: each.captured for key, each in inputs.items()}
