"""Rebuild the state after any step, by replaying from the nearest snapshot."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from gradstore.errors import InvalidInputError, NoPayloadError, NotFoundError, ReplayError
from gradstore.history.revisions import Revision, label
from gradstore.history.version import Version
from gradstore.history.walk import Progress, check_progress
from gradstore.recording import extras, run
from gradstore.recording.entry_digests import with_entries
from gradstore.recording.replay import Replay, optimizer_state_of
from gradstore.recording.run import Rules, State
from gradstore.runs.attachments import OPTIMIZER_EDITS, RESUME, SNAPSHOT
from gradstore.store import Store


@dataclass(frozen=True)
class Restored:
    """The result of `restore`."""

    step: int
    exact: bool
    """Whether every step was replayed and the weights, buffers and optimizer state were checked against the recorded
    digests and match. Always true without `approximate`."""
    replayed: int
    """The number of updates that were replayed after the snapshot."""
    state: State = field(repr=False)


class _OtherMachineError(ReplayError, InvalidInputError):
    """A replay differs because the machine does. Programs written for format 1 catch this as InvalidInputError."""


def rebuild(
    store: Store, revision: Revision, rules: Rules, approximate: bool = False, progress: Progress | None = None
) -> Restored:
    check_progress(progress)
    target, where = run.recorded(store, revision), label(revision)
    if not (snapshot := run.latest_with(store, target, SNAPSHOT)):
        raise run.no_snapshot_error(store, target, where)
    if snapshot.expired:
        raise NoPayloadError(f"{where} cannot be restored: its snapshot, at step {snapshot.step}, has expired")
    replay = Replay(store, snapshot, rules)
    try:
        for version, gradients in replay.steps_to(target, approximate):
            replay.load_edits(version)
            replay.update(version, gradients)
            if progress:
                progress(version.step - snapshot.step, target.step - snapshot.step)
        replay.check_buffers()
    except NoPayloadError as error:
        if not approximate:
            raise NoPayloadError(
                f"{where} cannot be restored exactly ({run.cause_of(error, target)}); "
                f"restore the snapshot at step {snapshot.step}, or ask for an approximation"
            ) from None
    wrong = [*map(repr, replay.deviations()), *map(optimizer_state_of, replay.optimizer_deviations())]
    if wrong and not approximate:
        fact = f"replaying {where} from step {snapshot.step} gives a different {wrong[0]} than was recorded"
        way_out = f"Restore the snapshot at step {snapshot.step}, or ask for an approximation"
        if causes := replay.rounding_causes():
            raise _OtherMachineError(f"{fact}; {', '.join(causes)}. {way_out}")
        raise ReplayError(
            f"{fact}. The stored data is intact, but the update here is not the one that ran, or depends on something "
            f"that was not recorded; `audit` finds the first step that differs. {way_out}"
        )
    exact = not wrong and replay.version == target
    return Restored(target.step, exact, replay.version.step - snapshot.step, rules.finish_replay(replay.state))


def restore_with_extras(
    store: Store, revision: Revision, rules: Rules, extra: extras.Extra, approximate: bool, progress: Progress | None
) -> Restored:
    """`rebuild` the state. If `extra` is given, also load those objects and set the global random generators."""
    objects = extras.named_extras(extra)
    resume = None if extra is None else read_resume_point(store, revision, objects, rules)
    restored = rebuild(store, revision, rules, approximate, progress)
    if resume:
        load_resume_edits(restored.state, resume)
        extras.load_extras(objects, resume["extra"], rules.objects)
        extras.set_random_state(random_state_at(store, run.recorded(store, revision)) or {})
    return restored


def read_resume_point(store: Store, revision: Revision, extra_names: Collection[str], rules: Rules) -> dict[str, Any]:
    """The extras, settings and edits that the iteration after `revision` starts from."""
    version, where = run.recorded(store, revision), label(revision)
    if RESUME not in version.attachments:
        nearest = run.latest_with(store, version, RESUME)
        advice = f"; the nearest step before it that has them is {nearest.step}" if nearest else ""
        raise NoPayloadError(f"{where} keeps no extras or generator state{advice}")
    resume = store.get(version, attachment=RESUME, framework=rules.framework)
    states = {name.removeprefix("extra:"): state for name, state in resume.items() if name.startswith("extra:")}
    if missing := [name for name in extra_names if name not in states]:
        raise NotFoundError(f"{where} has no extra {missing[0]!r}; it was recorded with {sorted(states)}")
    optimizer_edits = {OPTIMIZER_EDITS: resume.get(OPTIMIZER_EDITS, {"changed": {}})}
    return {"extra": states, "settings": resume["settings"], "edits": resume["edits"]} | optimizer_edits


def load_resume_edits(state: State, resume: Mapping[str, Any]) -> None:
    """Apply the changes that the loop made between a step's update and the end of its iteration."""
    state["weights"] |= resume["edits"]
    state["optimizer"] = with_entries(state["optimizer"], **resume[OPTIMIZER_EDITS])


def random_state_at(store: Store, version: Version) -> dict[str, Any] | None:
    """The generators' state, as NumPy arrays, if the version is a resume point."""
    if RESUME not in version.attachments:
        return None
    return dict(store.get(version, attachment=RESUME, names="random/*")["random"])
