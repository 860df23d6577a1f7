"""Replay some updates while they are recorded, and warn if a replay gives other bits. It attaches nothing.

The check copies an update's inputs, replays the update on the copies as a restore would, and compares the result
with the live state. To bound its memory it takes a sample of the weights. A sample is not enough for an optimizer that
couples its weights, such as Prodigy or LBFGS. So after a sample has failed, later checks take the weights in order,
up to `check_bytes`.
"""

from collections import Counter
from collections.abc import Hashable
from typing import Any

from gradstore.errors import LimitError
from gradstore.recording.capture import duplicate
from gradstore.recording.entry_digests import entries_of
from gradstore.recording.loop import Loop, Part, UpdateInputs
from gradstore.recording.replay import read_call
from gradstore.recording.run import State
from gradstore.recording.step import Collector, Step
from gradstore.recording.surroundings import Surroundings
from gradstore.recording.weight_digests import differences
from gradstore.runs.attachments import DRAWS, numbered

SAMPLE_BYTES = 64 << 20

_WAY_OUT = "Pass snapshot_every=1 to keep every step restorable"


class SelfCheck(Collector):
    """It must be the first collector, because it may turn a step into a snapshot."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self._is_on = loop, loop.options.check_bytes > 0 and not loop.is_replica
        self._updates = Counter[Hashable]()  # how many updates each arrangement of the parameter groups has made
        self._last_snapshot = 0
        self._samples_suffice = True
        self._part: Part | None = None
        self._surroundings: Surroundings | None = None

    def before_update(self, step: Step, inputs: UpdateInputs) -> None:
        loop, self._part = self.loop, None
        if not self._is_on or loop.is_partial or not self._is_due(step, loop.arrangement(inputs.settings)):
            return None
        limit = loop.options.check_bytes
        if not (part := loop.part_to_check(inputs, min(SAMPLE_BYTES, limit) if self._samples_suffice else None)):
            return self._warn(
                f"gradstore has not checked that step {step.number} can be replayed, because its state is larger than "
                f"check_bytes={limit}. Raise that option, or set it to 0 and `audit` the first steps yourself"
            )
        self._surroundings = self._surroundings or loop.surroundings()
        part.inputs = UpdateInputs(*duplicate(tuple(part.inputs), loop.rules.framework))
        self._part = part
        return None

    def _is_due(self, step: Step, arrangement: Hashable) -> bool:
        """Updates 1, 2, 3, 4, 8, 16 and so on of each arrangement are checked, and the first after each snapshot."""
        if arrangement is None or step.number % self.loop.options.snapshot_every == 0:
            return False
        self._updates[arrangement] += 1
        count = self._updates[arrangement]
        return count == 3 or count.bit_count() == 1 or step.number == self._last_snapshot + 1

    def record_state(self, step: Step, state: State) -> None:
        part, self._part = self._part, None
        if part and not step.is_snapshot and (failure := self._failure(step, part, state)):
            if not part.is_whole and self._samples_suffice:
                self._samples_suffice, step.is_snapshot = False, True  # so the next step is checked again
            else:
                self.loop.is_known_inexact = True
                self._warn(self._message(step, part, failure))
        if step.is_snapshot:
            self._last_snapshot = step.number

    def _failure(self, step: Step, part: Part, live: State) -> str | None:
        """How the replay differs from the live update, or None. If memory runs out, it warns and returns None."""
        loop = self.loop
        assert self._surroundings

        def read(attachment: str) -> Any:
            found = step.attachments.get(numbered(attachment, step.call))
            return duplicate(found.value, "numpy" if attachment == DRAWS else loop.rules.framework) if found else {}

        state, gradients, settings = part.inputs
        if state["buffers"]:  # a restore has only the buffers from after the update
            state["buffers"] = duplicate(live["buffers"], loop.rules.framework)
        call = read_call(read, gradients, step.number, given=settings)
        if part.side_effect and (side_effect := part.side_effect(live)):
            return side_effect
        try:
            with loop.trial_rules() as rules, self._surroundings.as_first_seen():
                replayed = rules.replay(loop.environment(), state, call)
        except Exception as error:  # the update is the user's code
            # PyTorch's CPU allocator raises a plain RuntimeError.
            if not isinstance(error, LimitError | MemoryError) and "can't allocate memory" not in str(error):
                return f"its replay fails ({type(error).__name__}: {error})"
            self._warn(
                f"gradstore has not checked that step {step.number} and later steps can be replayed, because memory "
                f"ran out. Lower check_bytes={loop.options.check_bytes}, or `audit` the first steps yourself"
            )
            return None
        weights = {name: live["weights"].get(name) for name in replayed["weights"]}
        if wrong := differences(replayed["weights"], weights):
            return f"its replay gives a different {next(iter(wrong))!r}"
        ours, theirs = entries_of(replayed["optimizer"]), entries_of(live["optimizer"])
        names = [name for name in {**ours, **theirs} if part.covers(name) and not loop.rules.is_setting(name)]
        if wrong := differences(*({name: each.get(name) for name in names} for each in (ours, theirs))):
            return f"its replay gives a different optimizer state for {next(iter(wrong))!r}"
        return None

    def _message(self, step: Step, part: Part, failure: str) -> str:
        if part.is_whole:
            is_replayed = failure.startswith("its replay")
            cause = self.loop.likely_cause(part.inputs.settings) if is_replayed else "A replay would not"
            return f"step {step.number} cannot be restored, and later steps may not: {failure}. {cause}. {_WAY_OUT}"
        return (
            f"step {step.number} may not be restorable: {failure}. Only the weights that fit into check_bytes="
            f"{self.loop.options.check_bytes} were replayed, which is too few if the optimizer couples its weights. "
            f"Raise that option, or `audit` the first steps. {_WAY_OUT}"
        )

    def _warn(self, message: str) -> None:
        self._is_on = False
        self.loop.warn(message)
