"""Rebuild the state after any step, by replaying from the nearest snapshot."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from gradstore.errors import NoPayloadError, NotFoundError, ReplayError, UntrustedTapeError
from gradstore.history.revisions import Revision, label
from gradstore.history.version import Version
from gradstore.history.walk import Progress, check_progress
from gradstore.recording import extras, run
from gradstore.recording.entry_digests import with_entries
from gradstore.recording.replay import Recomputation, Replay, optimizer_state_of
from gradstore.recording.run import OtherMachineError, Rules, State
from gradstore.recording.tapes import mismatched_gradients
from gradstore.runs.attachments import OPTIMIZER_EDITS, RESUME, SNAPSHOT
from gradstore.runs.ranks import rank_of
from gradstore.store import Store


@dataclass(frozen=True)
class Restored:
    """The result of `restore`."""

    step: int
    exact: bool
    """Whether every step was replayed and the weights, buffers and optimizer state were checked against the recorded
    digests and match. Always true without `approximate`. A run in format 1 has no digests of its optimizer's state."""
    replayed: int
    """The number of updates that were replayed after the snapshot."""
    state: State = field(repr=False)


def rebuild(
    store: Store,
    revision: Revision,
    rules: Rules,
    approximate: bool = False,
    progress: Progress | None = None,
    recomputation: Recomputation | None = None,
) -> Restored:
    check_progress(progress)
    target, where = run.recorded(store, revision), label(revision)
    if not (snapshot := run.latest_with(store, target, SNAPSHOT)):
        raise run.no_snapshot_error(store, target, where)
    if snapshot.expired:
        raise NoPayloadError(f"{where} cannot be restored: its snapshot, at step {snapshot.step}, has expired")
    replay, failure = Replay(store, snapshot, rules, approximate, recomputation), None
    if recomputation:
        _start_recomputing(store, replay, rules, recomputation)
    try:
        for version, gradients in replay.steps_to(target):
            if recomputation and not approximate:
                failure = failure or _recomputation_error(replay, version, gradients, rules)
            if failure and not rank_of(version):  # a rank must go on, or the others would wait for it forever
                break
            replay.load_edits(version)
            replay.prepare_update(version, gradients)
            replay.finish_update()
            if progress:
                progress(version.step - snapshot.step, target.step - snapshot.step)
        if failure:
            raise failure
        replay.check_buffers()
    except UntrustedTapeError:
        raise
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
            raise OtherMachineError(f"{fact}; {', '.join(causes)}. {way_out}")
        raise ReplayError(
            f"{fact}. The stored data is intact, but the optimizer's code has changed, or the update depends on "
            f"something that was not recorded; `audit` finds the first step that differs. {way_out}"
        )
    exact = not wrong and replay.version == target
    return Restored(target.step, exact, replay.version.step - snapshot.step, rules.finish_replay(replay.state))


def _start_recomputing(store: Store, replay: Replay, rules: Rules, recomputation: Recomputation) -> None:
    """Set the random generators as they were at the snapshot, so that dropout draws the same masks."""
    start = replay.version
    if recomputation.replica:
        start = run.recorded(store, f"{recomputation.replica}@{start.step}")
        replay.state["buffers"] = store.get(start, attachment=SNAPSHOT, framework=rules.framework)["buffers"]
    rules.set_random_state(random_state_at(store, start) or {})


def _recomputation_error(replay: Replay, version: Version, gradients: Any, rules: Rules) -> ReplayError | None:
    missing = [name for name in version.tensors if name.partition("/")[0] not in gradients and name not in gradients]
    if not (wrong := missing or mismatched_gradients(version, gradients, rules)):
        return None
    causes = replay.rounding_causes(in_backward=True) or ["it must repeat that step's data, random draws and clipping"]
    fact = f"recompute= gives a different gradient of {wrong[0]!r} than step {version.step} had"
    return ReplayError(f"{fact}; {', '.join(causes)}")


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
