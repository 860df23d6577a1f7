"""Collect what an `Observer` has seen of the forward and backward passes before an update."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from gradstore.recording.capture import Captured
from gradstore.recording.loop import UpdateInputs
from gradstore.recording.run import State
from gradstore.recording.step import Step
from gradstore.runs.attachments import ENVIRONMENT, OBSERVATIONS
from gradstore.runs.observations import Observation, StepObservations
from gradstore.runtime.lazy import PendingMapping
from gradstore.torch import compat, switches
from gradstore.torch.live import LiveModel
from gradstore.torch.loop import TorchCollector, TorchLoop
from gradstore.torch.observing.observer import Collected, Observer, Row


class Observations(TorchCollector):
    """It must run after `Environment`."""

    def __init__(self, loop: TorchLoop, observer: Observer, is_wanted: Callable[[], bool]) -> None:
        """`observer` may have been started earlier, so that it has seen the first backward pass."""
        self.loop, self._observer = loop, observer
        self._environment_step = 0
        self._taken = Collected()
        self._known_model: LiveModel | None = None
        self._old_gradient_rows: list[Row] = []  # from the last backward pass, which may serve several updates
        self._observed: StepObservations | None = None
        observer.is_wanted, observer.old_gradients = is_wanted, self._old_gradients
        self._find_modules()

    def hook_model(self, hooks: ExitStack) -> None:
        hooks.enter_context(self._observer.tracking())
        hooks.enter_context(compat.watching_compiled_calls(self._observer.on_compiled_call))

    def enter_update(self) -> None:
        self._taken = self._observer.take()

    def leave_update(self) -> None:
        self._observer.take()  # the optimizer may have called its closure again
        self._find_modules()

    def _find_modules(self) -> None:
        if self._known_model is self.loop.live:
            return
        self._known_model = self.loop.live
        names = {each: compat.without_wrapper_parts(name) for name, each in self.loop.live.model.named_modules()}
        self._observer.names, self._observer.devices = names, frozenset(self.loop.rules.devices)

    def _old_gradients(self) -> dict[str, Any]:
        """For each optimizer, the smallest gradient that exists already. It shows whether the loop clears them."""
        found = {}
        for optimizer in self.loop.live.optimizers:
            if gradients := {
                name: grad for name, each in optimizer.own_weights.items() if (grad := each.grad) is not None
            }:
                smallest = min(gradients, key=lambda name: gradients[name].numel())
                found[smallest] = gradients[smallest]
        return found

    def before_update(self, step: Step, inputs: UpdateInputs) -> None:
        taken, names, self._observed = self._taken, self._observer.names or {}, None
        rows, side_modules, has_other_calls = _rows_that_matter(taken, names)
        taken.rows.clear()  # the rows and their calls refer to each other
        if taken.backward_passes:
            self._old_gradient_rows = [row for row in rows if row.kind == "old gradient"]
        else:
            rows += self._old_gradient_rows
        # Another optimizer's gradients may yet be cleared before its own backward pass, as in a GAN.
        rows = [row for row in rows if row.kind != "old gradient" or row.name in inputs.gradients]
        if not self._observer.keeps_inputs or not (rows or taken.incomplete_reason):
            return
        at_update = switches.read()
        in_forward = {name: value for name, value in taken.switches.items() if (name, value) not in at_update.items()}
        in_forward["trainable weights"] = len(self.loop.live.trainable)
        self._observed = observed = StepObservations(
            has_modules=self._observer.keeps_modules,
            switches=in_forward,
            side_modules=side_modules,
            compiled=sorted(names[each] for each in taken.compiled if each in names),
            detaching=[names[each] for each in taken.detaching if each in names],
            without_input_graph=sorted(names[each] for each in taken.without_input_graph if each in names),
            has_calls_without_gradients=has_other_calls,
            incomplete_reason=taken.incomplete_reason,
        )
        labelled = [(row.kind, names.get(row.module), row.name, names.get(row.producer)) for row in rows]  # type: ignore[arg-type]
        measurements = [row.measurement for row in rows]

        def pack() -> dict[str, bytes]:
            observed.rows = [Observation(*label, *read()) for label, read in zip(labelled, measurements, strict=True)]
            return observed.pack()

        step.attach_to_call(OBSERVATIONS, Captured(PendingMapping(("labels", "records"), pack)))

    def record_state(self, step: Step, state: State) -> None:
        if ENVIRONMENT in step.attachments:
            self._environment_step = step.number
        if self._observed:
            self._observed.environment_step = self._environment_step


def _rows_that_matter(taken: Collected, names: dict[Any, str]) -> tuple[list[Row], list[str], bool]:
    """Leave out evaluations: the calls that got no gradient, of a module that has other calls which did.

    Any other call without a gradient may have fed a later one, as a frozen backbone does. Of those side calls, the last
    of each module is kept. Returns the rows in the order of execution, the side calls' modules, and whether any call
    was left out.
    """
    rows = sorted(
        [*taken.rows, *(row for own in taken.without_gradients.values() for row in own)], key=lambda r: r.order
    )
    rows = [row for row in rows if not row.forward_pass or row.forward_pass.module in names]
    passes = dict.fromkeys(row.forward_pass for row in rows if row.forward_pass)
    trained = {each.module for each in passes if each.is_reached}
    side = {each.module: each for each in passes if each.module not in trained}
    kept = {None, *(each for each in passes if each.is_reached), *side.values()}
    side_modules = [names[each] for each in side if trained]
    return [row for row in rows if row.forward_pass in kept], side_modules, not kept.issuperset(passes)
