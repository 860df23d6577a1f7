"""Restore and audit a run of several ranks, each from its own ref."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gradstore.analysis.ranks import OTHER_LAUNCH, any_rank, shard_members, split
from gradstore.errors import CorruptError, InvalidInputError, NoPayloadError, NotFoundError
from gradstore.history.revisions import Revision, label
from gradstore.history.version import Version
from gradstore.history.walk import Progress
from gradstore.recording import run
from gradstore.recording.auditing import AuditReport, Recompute, audit_run
from gradstore.recording.following import deviations
from gradstore.recording.options import Checks
from gradstore.recording.restoring import Restored, rebuild
from gradstore.recording.run import Rules
from gradstore.recording.weight_digests import read_weight_digests
from gradstore.runs.ranks import Rank, rank_of, rank_ref
from gradstore.runtime.text import counted, listed
from gradstore.store import Store

_AS_RANK_0 = "ranks='single' gives every rank the state of rank 0, with its buffers, generators and extras"
_WHOLE = "`weights_at` gives its whole weights, for any number of ranks"


def own_shards(store: Store, revision: Revision, number: int, world: int) -> Revision:
    """Where one rank of a sharded model finds its part of `revision`."""
    name, place = split(revision)
    own = rank_ref(name, number) + place if rank_ref(name, number) in store.refs else any_rank(store, revision)
    rank = rank_of(run.recorded(store, own))
    if not rank or not rank.sharded:
        raise InvalidInputError(
            f"{label(revision)} holds whole tensors, and this model is sharded; load `weights_at` before you shard it"
        )
    if rank.world != world:
        raise _other_world(revision, rank, world, _WHOLE)
    if rank.number != number and own == revision:
        raise InvalidInputError(f"{label(revision)} holds the shards of rank {rank.number}, and this is rank {number}")
    if rank.number != number:
        raise NotFoundError(f"this store lacks {rank_ref(name, number)}, which holds this rank's shards; pull it")
    return own


def check_same_step(revision: Revision, found: Sequence[tuple[int, str]]) -> None:
    """`found` has the step and the launch that each rank is about to restore."""
    steps, name = sorted({step for step, _ in found}), split(revision)[0]
    if len(steps) > 1:
        raise InvalidInputError(
            f"{label(revision)} is at steps {listed(list(map(str, steps)))} on different ranks; restore one step, "
            f"such as {name}@{steps[0]}, and record on with start_step= and rewind=True"
        )
    if len(set(found)) > 1:
        raise InvalidInputError(f"the ranks' shards of {label(revision)} do not belong together: {OTHER_LAUNCH}")


def own_replica(store: Store, revision: Revision, number: int, world: int) -> Revision:
    """Where one rank of a model that is not sharded finds its own state. A process alone takes rank 0's."""
    found = any_rank(store, revision)
    version = run.recorded(store, found)
    rank, name = rank_of(version), split(revision)[0]
    if rank and found != revision:
        if not rank.sharded:
            raise _lacks_first(name)
        raise InvalidInputError(
            f"{label(revision)} was recorded in shards, by {counted(rank.world, 'rank')}; shard the model likewise "
            f"before you restore it, or pass ranks='sharded' if each rank has a model of its own. {_WHOLE}"
        )
    if not rank or rank.sharded or rank.number or world == 1:
        return revision
    if rank.world != world:
        raise _other_world(revision, rank, world, _AS_RANK_0)
    if not number:
        return revision
    own = f"{rank_ref(name, number)}@{version.step}"
    try:
        run.recorded(store, own)
    except NotFoundError as error:
        raise NotFoundError(
            f"rank {number} has no state of its own for {label(revision)} ({error}); {_AS_RANK_0}"
        ) from None
    return own


def rebuild_own(
    store: Store, revision: Revision, rules: Rules, approximate: bool, progress: Progress | None
) -> Restored:
    """`rebuild`, also for a replica: that has the weights and optimizer state of rank 0, and buffers of its own."""
    version = run.recorded(store, revision)
    if not (first := _first_ref(store, revision, version)):
        return rebuild(store, revision, rules, approximate, progress)
    restored = rebuild(store, f"{first}@{version.step}", rules, approximate, progress)
    marks = read_weight_digests(version)
    buffers = _buffers(store, version, rules)
    state = restored.state | {"buffers": {name: each for name, each in buffers.items() if name in marks["buffers"]}}
    if (wrong := list(deviations(state, marks, rules))) and not approximate:
        raise InvalidInputError(
            f"{label(revision)} had another {wrong[0]!r} than {first}@{version.step}, and keeps no weights of its "
            f"own; `blame` tells when they parted, and {_AS_RANK_0}"
        )
    return replace(restored, state=state, exact=restored.exact and not wrong)


def audit_ranks(
    store: Store, revision: Revision, rules: Rules, recompute: Recompute | None, checks: Checks
) -> AuditReport:
    """`audit_run`, also for a replica, and for all ranks of a sharded run."""
    if members := shard_members(store, revision):
        if recompute:
            raise InvalidInputError(f"recompute= takes one rank's ref at a time, such as {members[0].ref}")
        return _joined([audit_run(store, each.where, rules, None, checks) for each in members])
    try:
        version = run.recorded(store, revision)
        first = _first_ref(store, revision, version)
    except CorruptError:  # the audit reports it
        first = None
    if not first:
        return audit_run(store, revision, rules, recompute, checks)
    return _audit_replica(store, version, first, rules, recompute, checks)


def _audit_replica(
    store: Store, version: Version, first: str, rules: Rules, recompute: Recompute | None, checks: Checks
) -> AuditReport:
    rank = rank_of(version)
    assert rank
    if problems := store.verify(version, deep=True).problems:
        return AuditReport(str(problems[0]), problems[0].step, problems[0].tensor, "damage", rank=rank.number)
    if not (theirs := {each.step: each for each in store.log(first) if each.step <= version.step}):
        raise NoPayloadError(f"{first} begins after step {version.step}")
    report = audit_run(store, f"{first}@{max(theirs)}", rules, recompute, checks)
    if not report.ok:
        return replace(report, message=f"rank 0: {report.message}", rank=0)
    for own in reversed([each for each in store.log(version) if each.step in theirs]):
        ours, recorded = (read_weight_digests(each)["weights"] for each in (own, theirs[own.step]))
        if wrong := [name for name in recorded | ours if ours.get(name) != recorded.get(name)]:
            message = f"step {own.step} does not follow: rank {rank.number} has another {wrong[0]!r} than rank 0"
            return replace(report, message=message, step=own.step, tensor=wrong[0], kind="drift", rank=rank.number)
    return replace(report, message=f"{report.message}, and rank {rank.number} has the weights of rank 0")


def _joined(reports: list[AuditReport]) -> AuditReport:
    """The earliest failure of any rank, or else what holds for all."""
    if failed := [(report.step or 0, number) for number, report in enumerate(reports) if not report.ok]:
        number = min(failed)[1]
        return replace(reports[number], message=f"rank {number}: {reports[number].message}", rank=number)
    weakest = min(reports, key=lambda report: (report.exact, report.replayed))
    edited = tuple(sorted({step for report in reports for step in report.edited}))
    return replace(weakest, message=f"{weakest.message}, on {counted(len(reports), 'rank')}", edited=edited)


def _first_ref(store: Store, revision: Revision, version: Version) -> str | None:
    """The ref of rank 0, if `version` is a replica's."""
    rank, name = rank_of(version), split(revision)[0]
    if not rank or not rank.is_replica:
        return None
    if (first := name.removesuffix(rank_ref("", rank.number))) == name:
        raise InvalidInputError(
            f"{label(revision)} is a replica's, whose weights are in the run of rank 0; "
            f"name it as {rank_ref('RUN', rank.number)}@{version.step}, so that this can be found"
        )
    if first not in store.refs:
        raise _lacks_first(first)
    return first


def _buffers(store: Store, version: Version, rules: Rules) -> dict[str, Any]:
    """Each as it last changed."""
    buffers: dict[str, Any] = {}
    for each in store.log(version):
        if run.SNAPSHOT in each.attachments:
            return dict(store.get(each, attachment=run.SNAPSHOT, framework=rules.framework)["buffers"]) | buffers
        if run.BUFFERS in each.attachments:
            buffers = store.get(each, attachment=run.BUFFERS, framework=rules.framework) | buffers
    return buffers


def _lacks_first(first: str) -> NotFoundError:
    return NotFoundError(
        f"this store lacks {first}, in which rank 0 keeps the weights and gradients of all ranks; pull it"
    )


def _other_world(revision: Revision, rank: Rank, world: int, way_out: str) -> InvalidInputError:
    return InvalidInputError(
        f"{label(revision)} was recorded by {counted(rank.world, 'rank')}, and the world size is now {world}; {way_out}"
    )
