"""Replay a whole run, and name the first step that does not follow from the one before."""

import random
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from gradstore.errors import GradStoreError, InvalidInputError, NoPayloadError
from gradstore.history.revisions import Revision, label
from gradstore.history.version import Version
from gradstore.recording import run
from gradstore.recording.following import Follower
from gradstore.recording.options import Checks
from gradstore.recording.run import Rules, State
from gradstore.recording.weight_digests import differences
from gradstore.store import Store

ROUNDING = 1e-4  # of float32; it only chooses the words of a failure


@dataclass(frozen=True)
class AuditReport:
    """`step`, `tensor` and `kind` describe the first failure, and are None without one."""

    message: str
    step: int | None = None
    tensor: str | None = None
    kind: str | None = None
    """One of "update", "snapshot", "gradient", "edit", "environment", "drift" and "damage"."""
    replayed: int = 0
    recomputed: int = 0
    exact: bool = True
    """False if the tolerance was needed."""
    edited: tuple[int, ...] = ()
    """The steps before which weights were changed outside the optimizer."""
    rank: int | None = None
    """In a run of several ranks, the one that failed."""

    @property
    def ok(self) -> bool:
        return self.kind is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.message


class _Failure(Exception):  # noqa: N818
    """Its arguments are the step, the tensor, the kind and the cause."""


Recompute = Callable[[State, int], dict[str, Any]]


def audit_run(
    store: Store, revision: Revision, rules: Rules, recompute: Recompute | None, checks: Checks
) -> AuditReport:
    run.check_store(store)
    if problems := store.verify(revision, deep=True).problems:
        return AuditReport(str(problems[0]), problems[0].step, problems[0].tensor, "damage")
    last = run.recorded(store, revision)
    if not (stretches := _stretches(store, last)):
        raise run.no_snapshot(store, last, label(revision))
    first = stretches[0][0]
    auditor = _Auditor(store, rules, recompute, checks, last.step - first.step)
    step = tensor = kind = None
    try:
        auditor.follow(stretches, _sampled(range(first.step + 1, last.step + 1), checks.sample, recompute is not None))
        how = "bit for bit" if auditor.exact else f"within {checks.tolerance:g}"
        message = f"steps {first.step} to {last.step} follow from each other {how}"
        message += "; the steps before them have expired or are left out, and are not checked" * bool(first.parents)
    except _Failure as failure:
        step, tensor, kind, cause = failure.args
        message = f"step {step} does not follow: {cause}"
    except NoPayloadError as error:
        cause = run.cause_of(error, *(end for _, end in stretches))
        raise NoPayloadError(f"{label(revision)} cannot be audited: {cause}") from None
    return AuditReport(
        message, step, tensor, kind, auditor.replayed, auditor.recomputed, auditor.exact, tuple(auditor.edited)
    )


def _stretches(store: Store, last: Version) -> list[tuple[Version, Version]]:
    """The first and last version of each part that was recorded without a gap, back to what has expired."""
    stretches: list[tuple[Version, Version]] = []
    first = end = None
    for version in takewhile(lambda each: not each.expired, store.log(last)):
        end = end or version
        first = version if run.SNAPSHOT in version.attachments else first
        if first is version and run.SETTINGS not in version.attachments:
            stretches.append((version, end))
            first = end = None
    return ([(first, end)] if first and end else []) + stretches[::-1]


def _sampled(steps: range, sample: int | Collection[int] | None, can_recompute: bool) -> Container[int]:
    if sample is None:
        return steps if can_recompute else ()
    if not can_recompute:
        raise InvalidInputError("sample= chooses the steps for recompute=, which is missing")
    if isinstance(sample, int) and sample > 0:  # unseeded, so that a forger cannot know which
        return set(random.SystemRandom().sample(steps, min(sample, len(steps))))
    if not isinstance(sample, Collection) or not sample or any(step not in steps for step in sample):
        raise InvalidInputError(f"sample must be a count, or steps from {steps.start} to {steps.stop - 1}")
    return set(sample)


class _Auditor:
    _follower: Follower

    def __init__(self, store: Store, rules: Rules, recompute: Recompute | None, checks: Checks, total: int) -> None:
        self._store, self._rules, self._recompute, self._checks, self._total = store, rules, recompute, checks, total
        self.replayed = self.recomputed = 0
        self.exact = True
        self.edited: list[int] = []

    def follow(self, stretches: list[tuple[Version, Version]], sampled: Container[int]) -> None:
        for number, (first, last) in enumerate(stretches):
            if number:
                self.edited.append(first.step)
                if not self._checks.allow_edits:
                    cause = f"recording broke off after step {stretches[number - 1][1].step}, and began anew here"
                    raise _Failure(first.step, None, "edit", cause)
            self._follow(first, last, sampled)

    def _follow(self, first: Version, last: Version, sampled: Container[int]) -> None:
        self._follower = follower = Follower(self._store, first, self._rules)
        self._check_snapshot_marks()
        for version, gradients in follower.steps_to(last):
            if edited := follower.apply_edits(version):
                self.edited.append(version.step)
                if not self._checks.allow_edits:
                    cause = f"{edited[0]!r} was changed outside the optimizer before it"
                    raise _Failure(version.step, edited[0], "edit", cause)
            if self._recompute and version.step in sampled:
                with self._rules.applying(follower.environment):
                    found = differences(self._recompute(follower.state, version.step), gradients)
                self._judge(version.step, found, "gradient", "the gradient of {!r} is not what the data gives")
                self.recomputed += 1
            self._update(version, gradients)
            if run.SNAPSHOT in version.attachments:
                self._check_snapshot(version)
            self.replayed += 1
            if self._checks.progress:
                self._checks.progress(self.replayed, self._total)

    def _update(self, version: Version, gradients: dict[str, Any]) -> None:
        try:
            self._follower.update(version, gradients)
        except GradStoreError:
            raise
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise _Failure(version.step, None, "update", f"its update fails ({error!r})") from error
        self._judge(
            version.step, self._follower.deviations(), "update", "the update gives another {!r} than was recorded"
        )

    def _check_snapshot(self, version: Version) -> None:
        follower, snapshot = self._follower, run.whole_state(self._follower.read(run.SNAPSHOT))
        for part in snapshot:
            cause = (
                "the snapshot's " + ("optimizer state " if part == "optimizer" else "") + "{!r} is not the replayed one"
            )
            self._judge(version.step, differences(follower.state[part], snapshot[part]), "snapshot", cause)
        follower.state = snapshot  # so that tolerated rounding does not pile up
        self._check_snapshot_marks()

    def _check_snapshot_marks(self) -> None:
        if wrong := list(self._follower.deviations()):
            cause = f"the snapshot's {wrong[0]!r} does not match its digest"
            raise _Failure(self._follower.version.step, wrong[0], "snapshot", cause)

    def _judge(self, step: int, distances: dict[str, float], kind: str, cause: str) -> None:
        tolerance = self._checks.tolerance
        beyond = [name for name, distance in distances.items() if not tolerance or distance > tolerance]
        if not beyond:
            self.exact &= not distances
            return
        changes, worst = self._follower.excuses(in_backward=kind == "gradient"), max(distances.values())
        cause = cause.format(beyond[0])
        if changes and not tolerance and worst <= ROUNDING:
            kind, cause = "environment", f"{cause}, by so little that a tolerance of {ROUNDING} would cover it"
        elif changes:
            cause = f"{cause}, by {worst:.1g} in what was compared"
        raise _Failure(step, beyond[0], kind, "; ".join([cause, *changes]))
