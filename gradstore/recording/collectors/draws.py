"""Collect the state of each global random generator that the update draws from, as stochastic rounding does."""

from gradstore.recording.capture import capture
from gradstore.recording.entry_digests import digest_entries
from gradstore.recording.loop import UpdateInputs
from gradstore.recording.step import Collector, Step
from gradstore.runs.attachments import DRAWS


class Draws(Collector):
    def before_update(self, step: Step, inputs: UpdateInputs) -> None:
        loop = self.loop
        is_needed = loop.runs_user_code(inputs.settings) and not loop.is_partial and not loop.is_replica
        self._before = loop.rules.read_random_state() if is_needed else {}

    def after_update(self, step: Step) -> None:
        if not self._before:
            return
        rules = self.loop.rules
        before, after = (digest_entries(each, rules.measure) for each in (self._before, rules.read_random_state()))
        if drawn := {name: self._before[name] for name in before.changed(after)}:
            step.attach_to_call(DRAWS, capture(drawn, "the generators' state"))
