"""Collect what the next iteration starts from: random generators, extras, settings and edited weights.

A hook cannot see where an iteration ends. Generators and data loaders advance at the start of the next iteration, so a
snapshot step reads them right after its update. Schedulers, scalers and weight averages advance after the update, so
they are read as late as possible.
"""

from gradstore.recording.capture import Captured, capture
from gradstore.recording.collectors.edits import Edits
from gradstore.recording.extras import named_extras
from gradstore.recording.run import State
from gradstore.recording.step import Collector, Loop, Step
from gradstore.runs.attachments import RESUME


class Resume(Collector):
    def __init__(self, loop: Loop, edits: Edits) -> None:
        self.loop, self._edits, self._extras = loop, edits, named_extras(loop.options.extra)
        self._early: dict[str, Captured] = {}

    def record_state(self, step: Step, state: State) -> None:
        self._early = self._capture_early() if step.is_snapshot else {}

    def at_resume_point(self, step: Step, state: State | None, is_explicit: bool) -> None:
        early, self._early = self._early, {}
        parts = self._capture_early() if is_explicit or not early else early
        parts |= self._capture_extras(late=True)
        parts["settings"] = capture(self.loop.read_settings(), "the settings")
        parts["edits"] = capture(self._edits.find(state) if state else {}, "the weights")
        nbytes = sum(part.nbytes for part in parts.values())
        step.attach(RESUME, Captured({name: part.value for name, part in parts.items()}, nbytes))

    def _capture_early(self) -> dict[str, Captured]:
        extras = self._capture_extras(late=False)
        return extras | {"random": capture(self.loop.read_random_state(), "the generators' state")}

    def _capture_extras(self, late: bool) -> dict[str, Captured]:
        return {
            f"extra:{name}": capture(extra.state_dict(), f"the extra {name!r}")
            for name, extra in self._extras.items()
            if _advances_after_update(extra) == late
        }


def _advances_after_update(extra: object) -> bool:
    return any(callable(getattr(extra, method, None)) for method in ("step", "update", "update_parameters"))
