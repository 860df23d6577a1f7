"""Rebuild the state after any step, from the nearest snapshot."""

from dataclasses import dataclass, field
from typing import Any

from gradstore.errors import CorruptError, InvalidInputError, NoPayloadError, NotFoundError
from gradstore.history.revisions import Revision, label
from gradstore.history.version import Version
from gradstore.history.walk import Progress, check_progress
from gradstore.recording import run
from gradstore.recording.following import Follower
from gradstore.recording.run import Rules, State
from gradstore.store import Store


@dataclass(frozen=True)
class Restored:
    step: int
    exact: bool
    """Whether the state was replayed in full and matches the recorded digests; always so unless `approximate`."""
    replayed: int
    """How many updates followed the snapshot."""
    state: State = field(repr=False)


def rebuild(
    store: Store, revision: Revision, rules: Rules, approximate: bool = False, progress: Progress | None = None
) -> Restored:
    check_progress(progress)
    target, where = run.recorded(store, revision), label(revision)
    snapshot = run.latest_with(store, target, run.SNAPSHOT)
    if not snapshot:
        raise run.no_snapshot(store, target, where)
    if snapshot.expired:
        raise NoPayloadError(f"{where} cannot be restored: its snapshot, at step {snapshot.step}, has expired")
    follower = Follower(store, snapshot, rules)
    try:
        for version, gradients in follower.steps_to(target, approximate):
            follower.apply_edits(version)
            follower.update(version, gradients)
            if progress:
                progress(version.step - snapshot.step, target.step - snapshot.step)
    except NoPayloadError as error:
        if not approximate:
            raise NoPayloadError(
                f"{where} cannot be restored exactly ({run.cause_of(error, target)}); "
                f"restore the snapshot at step {snapshot.step}, or ask for an approximation"
            ) from None
    wrong = follower.deviations()
    if wrong and not approximate:
        raise _mismatch(where, next(iter(wrong)), snapshot, follower.excuses())
    exact = not wrong and follower.version == target
    return Restored(target.step, exact, follower.version.step - snapshot.step, rules.finish_replay(follower.state))


def _mismatch(where: str, name: str, snapshot: Version, changes: list[str]) -> Exception:
    fact = f"replaying {where} from step {snapshot.step} gives another {name!r} than was recorded"
    if changes:
        return InvalidInputError(f"{fact}; {', '.join(changes)}. Restore a snapshot, or ask for an approximation")
    return CorruptError(f"{fact}; `audit` finds the first step that does not follow")


def resume_data(store: Store, revision: Revision, wanted: list[str], rules: Rules) -> dict[str, Any]:
    """What the iteration after `revision` starts from, apart from the generators. It must hold the `wanted` extras."""
    version, where = run.recorded(store, revision), label(revision)
    if run.RESUME not in version.attachments:
        nearest = run.latest_with(store, version, run.RESUME)
        way_out = f"; the nearest step before it that has them is {nearest.step}" if nearest else ""
        raise NoPayloadError(f"{where} keeps no extras or generator state{way_out}")
    resume = store.get(version, attachment=run.RESUME, framework=rules.framework)
    kept = {name.removeprefix("extra:"): state for name, state in resume.items() if name.startswith("extra:")}
    if missing := [name for name in wanted if name not in kept]:
        raise NotFoundError(f"{where} has no extra {missing[0]!r}; it was recorded with {sorted(kept)}")
    return {"extra": kept, "settings": resume["settings"], "edits": resume["edits"]}


def random_state_at(store: Store, revision: Revision) -> dict[str, Any] | None:
    version = run.recorded(store, revision)
    if run.RESUME not in version.attachments:
        return None
    return dict(store.get(version, attachment=run.RESUME, names="random/*")["random"])
