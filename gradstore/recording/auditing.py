"""Replay a whole run, and report the first step that does not follow from the one before."""

import random
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from gradstore.errors import InvalidInputError, NoPayloadError, ReplayError, UntrustedTapeError
from gradstore.history.revisions import Revision, label
from gradstore.history.version import Version, node_of
from gradstore.recording import run
from gradstore.recording.options import Checks
from gradstore.recording.replay import Replay, optimizer_state_of
from gradstore.recording.run import OtherMachineError, Rules, State
from gradstore.recording.weight_digests import differences
from gradstore.retention.restorable import follows_gap
from gradstore.runs.attachments import SETTINGS, SNAPSHOT
from gradstore.store import Store, context_of

ROUNDING = 1e-4
"""A relative difference that float32 rounding can explain. It affects only how a failure is classified and worded."""

Recompute = Callable[[State, Version], dict[str, Any]]


@dataclass(frozen=True)
class AuditReport:
    """The result of `audit`. `step`, `tensor` and `kind` describe the first failure, and are None if there is none."""

    message: str
    step: int | None = None
    tensor: str | None = None
    kind: str | None = None
    """One of "update", "snapshot", "gradient", "edit", "environment", "drift" and "damage"."""
    replayed: int = 0
    recomputed: int = 0
    exact: bool = True
    """False if some difference was accepted only because of the tolerance."""
    edited: tuple[int, ...] = ()
    """The steps before which weights were changed outside the optimizer."""
    rank: int | None = None
    """In a distributed run, the rank that failed."""

    @property
    def ok(self) -> bool:
        return self.kind is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.message


class _StepError(Exception):
    """A step does not follow. The arguments are the step, the tensor, the kind and the cause."""


class _Segment(NamedTuple):
    """A part of a run that was recorded without a gap. Its first version has a snapshot."""

    first: Version
    last: Version


def audit_run(
    store: Store, revision: Revision, rules: Rules, recompute: Recompute | None, checks: Checks
) -> AuditReport:
    context_of(store)  # raises if `store` is not a Store
    if problems := store.verify(revision, deep=True).problems:
        return AuditReport(str(problems[0]), problems[0].step, problems[0].tensor, "damage")
    last = run.recorded(store, revision)
    if not (segments := _segments(store, last)):
        raise run.no_snapshot_error(store, last, label(revision))
    first = segments[0].first
    auditor = _Auditor(store, rules, recompute, checks, range(first.step + 1, last.step + 1))
    step = tensor = kind = None
    try:
        for number, segment in enumerate(segments):
            if number:
                cause = f"recording stopped after step {segments[number - 1].last.step}, and started again here"
                auditor.note_edit(segment.first.step, None, cause)
            auditor.check_segment(segment)
        how = "bit for bit" if auditor.exact else f"within {checks.tolerance:g}"
        message = f"steps {first.step} to {last.step} follow from each other {how}"
        if first.parents:
            message += "; the steps before them have expired or are left out, and are not checked"
    except _StepError as failure:
        step, tensor, kind, cause = failure.args
        message = f"step {step} does not follow: {cause}"
    except UntrustedTapeError:
        raise
    except NoPayloadError as error:
        cause = run.cause_of(error, *(segment.last for segment in segments))
        raise NoPayloadError(f"{label(revision)} cannot be audited: {cause}") from None
    return AuditReport(
        message, step, tensor, kind, auditor.replayed, auditor.recomputed, auditor.exact, tuple(auditor.edited)
    )


def _segments(store: Store, last: Version) -> list[_Segment]:
    """The segments of the run, oldest first, as far back as no step has expired."""
    segments: list[_Segment] = []
    first = end = None
    for version in takewhile(lambda each: not each.expired, store.log(last)):
        end = end or version
        first = version if SNAPSHOT in version.attachments else first
        if first is version and (SETTINGS not in version.attachments or follows_gap(node_of(version))):
            segments.append(_Segment(version, end))
            first = end = None
    return ([_Segment(first, end)] if first and end else []) + segments[::-1]


def _steps_to_recompute(steps: range, sample: int | Collection[int] | None, can_recompute: bool) -> Container[int]:
    if sample is None:
        return steps
    if not can_recompute:
        raise InvalidInputError("sample= chooses the steps for recompute=, which is missing")
    if isinstance(sample, int) and sample > 0:  # unseeded, so that a forger cannot predict the steps
        return set(random.SystemRandom().sample(steps, min(sample, len(steps))))
    if not isinstance(sample, Collection) or not sample or any(step not in steps for step in sample):
        raise InvalidInputError(f"sample must be a count, or steps from {steps.start} to {steps.stop - 1}")
    return set(sample)


class _Auditor:
    """Checks steps and counts them. The first failed check raises `_StepError`."""

    _replay: Replay

    def __init__(self, store: Store, rules: Rules, recompute: Recompute | None, checks: Checks, steps: range) -> None:
        self._store, self._rules, self._recompute, self._checks, self._steps = store, rules, recompute, checks, steps
        self._sampled = _steps_to_recompute(steps, checks.sample, recompute is not None)
        self.replayed = self.recomputed = 0
        self.exact = True
        self.edited: list[int] = []

    def note_edit(self, step: int, tensor: str | None, cause: str) -> None:
        self.edited += [step] * (step not in self.edited[-1:])
        if not self._checks.allow_edits:
            raise _StepError(step, tensor, "edit", cause)

    def _note_edits(self, step: int, edited: dict[str, str], when: str) -> None:
        for tensor, phrase in edited.items():
            self.note_edit(step, tensor or None, f"{phrase} was changed outside the optimizer {when}")

    def check_segment(self, segment: _Segment) -> None:
        self._replay = replay = Replay(self._store, segment.first, self._rules, bool(self._checks.tolerance))
        self._check_snapshot_digests()
        for version, gradients in replay.steps_to(segment.last):
            self._note_edits(version.step, replay.load_edits(version), "before it")
            recomputed = None
            if self._recompute and version.step in self._sampled:
                recomputed = self._rules.reproduce(replay.environment, partial(self._recompute, replay.state, version))
            self._check_update(version, gradients, recomputed)
            if SNAPSHOT in version.attachments:
                self._check_snapshot(version.step)
            self.replayed += 1
            if self._checks.progress:
                self._checks.progress(self.replayed, len(self._steps))

    def _check_update(self, version: Version, stored: dict[str, Any], recomputed: dict[str, Any] | None) -> None:
        try:
            gradients = self._replay.prepare_update(version, stored)
            if recomputed is not None:
                found = differences(recomputed, gradients)
                self._judge(version.step, found, "gradient", "the gradient of {!r} is not what the data gives")
                self.recomputed += 1
            self._replay.finish_update()
        except ReplayError as error:
            kind = "environment" if isinstance(error, OtherMachineError) else "update"
            raise _StepError(version.step, None, kind, str(error).partition(". ")[0]) from error
        self._note_edits(version.step, self._replay.edited, "between its updates")
        self._replay.check_buffers()
        found = self._replay.deviations()
        self._judge(version.step, found, "update", "the update gives a different {!r} than was recorded")
        found = dict.fromkeys(self._replay.optimizer_deviations(), 0.0)  # a digest tells no distance
        self._judge(
            version.step, found, "update", "the update gives a different optimizer state {!r} than was recorded"
        )

    def _check_snapshot(self, step: int) -> None:
        snapshot = self._replay.read_snapshot()
        for part, stored in snapshot.items():
            what = "optimizer state {!r}" if part == "optimizer" else "{!r}"
            found = differences(self._replay.state[part], stored)
            self._judge(step, found, "snapshot", f"the snapshot's {what} is not the replayed one")
        self._replay.state = snapshot  # so that tolerated rounding errors do not accumulate
        self._check_snapshot_digests()

    def _check_snapshot_digests(self) -> None:
        if wrong := list(self._replay.deviations()):
            cause = f"the snapshot's {wrong[0]!r} does not match its digest"
            raise _StepError(self._replay.version.step, wrong[0], "snapshot", cause)
        if wrong := self._replay.optimizer_deviations():
            cause = f"the snapshot's {optimizer_state_of(wrong[0])} does not match its digest"
            raise _StepError(self._replay.version.step, wrong[0] or None, "snapshot", cause)

    def _judge(self, step: int, distances: dict[str, float], kind: str, template: str) -> None:
        """Raise if a tensor differs by more than the tolerance. Its name goes into `template`."""
        tolerance = self._checks.tolerance
        failed = [name for name, distance in distances.items() if not tolerance or distance > tolerance]
        if not failed:
            self.exact &= not distances
            return
        explanations, worst = self._replay.rounding_causes(in_backward=kind == "gradient"), max(distances.values())
        cause = template.format(failed[0])
        if explanations and not tolerance and worst <= ROUNDING:
            kind, cause = "environment", f"{cause}, by so little that a tolerance of {ROUNDING} would cover it"
        elif explanations:
            cause = f"{cause}, by a relative distance of {worst:.1g}"
        raise _StepError(step, failed[0] or None, kind, "; ".join([cause, *explanations]))
