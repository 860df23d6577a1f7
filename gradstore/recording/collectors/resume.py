"""Collect what the next iteration starts from: random generators, extras, settings and edited weights.

A hook cannot see where an iteration ends. Generators and data loaders advance at the start of the next iteration, so a
snapshot step reads them right after its update. Schedulers, scalers and weight averages advance after the update, so
they are read as late as possible.
"""

from collections.abc import Container

from gradstore.recording.capture import Captured, capture
from gradstore.recording.collectors.edits import Edits
from gradstore.recording.collectors.optimizer_state import OptimizerState
from gradstore.recording.collectors.unselected_weights import UnselectedWeights
from gradstore.recording.extras import named_extras
from gradstore.recording.loop import Loop
from gradstore.recording.run import State
from gradstore.recording.step import Collector, Step
from gradstore.runs.attachments import OPTIMIZER_EDITS, RESUME


class Resume(Collector):
    def __init__(self, loop: Loop, edits: Edits, unselected: UnselectedWeights, optimizer: OptimizerState) -> None:
        self.loop, self._extras = loop, named_extras(loop.options.extra)
        self._edits, self._unselected, self._optimizer = edits, unselected, optimizer
        self._early: dict[str, Captured] = {}

    def record_state(self, step: Step, state: State) -> None:
        self._early = self._capture_early() if step.is_snapshot else {}

    def at_resume_point(self, step: Step, state: State | None, is_explicit: bool) -> None:
        early, self._early = self._early, {}
        parts = self._capture_early() if is_explicit or not early else early
        parts |= self._capture_extras(late=True, skip=parts)
        parts["settings"] = capture(self.loop.read_settings(), "the settings")
        edits = self._edits.find(state) | self._unselected.find_edits(state) if state else {}
        parts["edits"] = capture(edits, "the weights")
        if state and (optimizer_edits := self._optimizer.find_edits(state)):
            parts[OPTIMIZER_EDITS] = capture(optimizer_edits, "the optimizer's state")
        nbytes = sum(part.nbytes for part in parts.values())
        step.attach(RESUME, Captured({name: part.value for name, part in parts.items()}, nbytes))

    def _capture_early(self) -> dict[str, Captured]:
        extras = self._capture_extras(late=False, skip=())
        return extras | {"random": capture(self.loop.read_random_state(), "the generators' state")}

    def _capture_extras(self, late: bool, skip: Container[str]) -> dict[str, Captured]:
        """`skip` has the parts that were captured early."""
        return {
            f"extra:{name}": capture(self.loop.described(extra.state_dict(), f"the extra {name!r}", extra), name)
            for name, extra in self._extras.items()
            if f"extra:{name}" not in skip and (late or not _advances_after_update(extra))
        }


def _advances_after_update(extra: object) -> bool:
    """True for a scheduler or scaler, and for a module, such as a copy of the model that holds an average."""
    methods = ("step", "update", "update_parameters", "parameters")
    return any(callable(getattr(extra, method, None)) for method in methods)
