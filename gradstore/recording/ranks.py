"""Restore and audit a distributed run, in which each rank has its own ref.

In a *sharded* run (FSDP2) each rank records its own shards. In a replicated run (DDP) rank 0 records the gradients,
weights and optimizer state. The other ranks are *replicas*, which record only their buffers, generators and extras.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from gradstore.analysis.ranks import OTHER_LAUNCH, any_rank, shard_members, split
from gradstore.errors import CorruptError, InvalidInputError, NoPayloadError, NotFoundError
from gradstore.history.revisions import Revision, label
from gradstore.history.version import Version
from gradstore.history.walk import Progress
from gradstore.recording import run
from gradstore.recording.auditing import AuditReport, Recompute, audit_run
from gradstore.recording.options import Checks
from gradstore.recording.replay import Recomputation, deviations
from gradstore.recording.restoring import Restored, rebuild
from gradstore.recording.run import Rules, State
from gradstore.recording.weight_digests import read_weight_digests
from gradstore.runs.attachments import BUFFERS, SNAPSHOT
from gradstore.runs.ranks import Rank, rank_of, rank_ref
from gradstore.runtime.text import counted, listed
from gradstore.store import Store

_USE_RANK_0 = "ranks='single' gives every rank the state of rank 0, with its buffers, generators and extras"
_USE_WEIGHTS_AT = "`weights_at` gives its whole weights, for any number of ranks"


def shard_revision(store: Store, revision: Revision, number: int, world: int) -> Revision:
    """The revision that holds the shards of rank `number` for `revision`."""
    name, suffix = split(revision)
    own = rank_ref(name, number) + suffix if rank_ref(name, number) in store.refs else any_rank(store, revision)
    rank = rank_of(run.recorded(store, own))
    if not rank or not rank.sharded:
        raise InvalidInputError(
            f"{label(revision)} holds whole tensors, and this model is sharded; load `weights_at` before you shard it"
        )
    if rank.world != world:
        raise _world_size_error(revision, rank, world, _USE_WEIGHTS_AT)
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
            f"such as {name}@{steps[0]}, and continue recording with start_step= and rewind=True"
        )
    if len(set(found)) > 1:
        raise InvalidInputError(f"the ranks' shards of {label(revision)} do not belong together: {OTHER_LAUNCH}")


def replica_revision(store: Store, revision: Revision, number: int, world: int) -> Revision:
    """The revision that holds the state of rank `number` of an unsharded model. A single process gets rank 0's."""
    found = any_rank(store, revision)
    version = run.recorded(store, found)
    rank, name = rank_of(version), split(revision)[0]
    if rank and found != revision:
        if not rank.sharded:
            raise _missing_rank_0_error(name)
        raise InvalidInputError(
            f"{label(revision)} was recorded in shards, by {counted(rank.world, 'rank')}; shard the model the same "
            f"way before you restore it, or pass ranks='sharded' if each rank has a model of its own. {_USE_WEIGHTS_AT}"
        )
    if not rank or rank.sharded or rank.number or world == 1:
        return revision
    if rank.world != world:
        raise _world_size_error(revision, rank, world, _USE_RANK_0)
    if not number:
        return revision
    own = f"{rank_ref(name, number)}@{version.step}"
    try:
        run.recorded(store, own)
    except NotFoundError as error:
        raise NotFoundError(
            f"rank {number} has no state of its own for {label(revision)} ({error}); {_USE_RANK_0}"
        ) from None
    return own


def rebuild_rank(
    store: Store,
    revision: Revision,
    rules: Rules,
    approximate: bool,
    progress: Progress | None,
    advance: Callable[[State, Version], dict[str, Any]] | None = None,
) -> Restored:
    """Like `rebuild`. For a replica, combine the weights and optimizer state of rank 0 with its own buffers."""
    version = run.recorded(store, revision)
    if not (main_ref := _ref_of_rank_0(store, revision, version)):
        return rebuild(store, revision, rules, approximate, progress, advance and Recomputation(advance))
    recomputation = advance and Recomputation(advance, replica=split(revision)[0])
    restored = rebuild(store, f"{main_ref}@{version.step}", rules, approximate, progress, recomputation)
    digests = read_weight_digests(version)
    buffers = restored.state["buffers"] if advance else _replica_buffers(store, version, rules)
    state = restored.state | {"buffers": {name: each for name, each in buffers.items() if name in digests["buffers"]}}
    if (wrong := list(deviations(state, digests, rules))) and not approximate:
        raise InvalidInputError(
            f"{label(revision)} had a different {wrong[0]!r} than {main_ref}@{version.step}, and keeps no weights of "
            f"its own; `blame` tells when the two diverged, and {_USE_RANK_0}"
        )
    return replace(restored, state=state, exact=restored.exact and not wrong)


def audit_ranks(
    store: Store, revision: Revision, rules: Rules, recompute: Recompute | None, checks: Checks
) -> AuditReport:
    """Like `audit_run`, but `revision` may also name a replica, or all ranks of a sharded run."""
    if members := shard_members(store, revision):
        if recompute:
            raise InvalidInputError(f"recompute= takes one rank's ref at a time, such as {members[0].ref}")
        return _combined([audit_run(store, each.where, rules, None, checks) for each in members])
    try:
        version = run.recorded(store, revision)
        main_ref = _ref_of_rank_0(store, revision, version)
    except CorruptError:  # `audit_run` reports the damage
        main_ref = None
    if not main_ref:
        return audit_run(store, revision, rules, recompute, checks)
    return _audit_replica(store, version, main_ref, rules, recompute, checks)


def _audit_replica(
    store: Store, version: Version, main_ref: str, rules: Rules, recompute: Recompute | None, checks: Checks
) -> AuditReport:
    rank = rank_of(version)
    assert rank
    if problems := store.verify(version, deep=True).problems:
        return AuditReport(str(problems[0]), problems[0].step, problems[0].tensor, "damage", rank=rank.number)
    if not (theirs := {each.step: each for each in store.log(main_ref) if each.step <= version.step}):
        raise NoPayloadError(f"{main_ref} begins after step {version.step}")
    report = audit_run(store, f"{main_ref}@{max(theirs)}", rules, recompute, checks)
    if not report.ok:
        return replace(report, message=f"rank 0: {report.message}", rank=0)
    for own in reversed([each for each in store.log(version) if each.step in theirs]):
        ours, recorded = (read_weight_digests(each)["weights"] for each in (own, theirs[own.step]))
        if wrong := [name for name in recorded | ours if ours.get(name) != recorded.get(name)]:
            message = f"step {own.step} does not follow: rank {rank.number} has a different {wrong[0]!r} than rank 0"
            return replace(report, message=message, step=own.step, tensor=wrong[0], kind="drift", rank=rank.number)
    return replace(report, message=f"{report.message}, and rank {rank.number} has the weights of rank 0")


def _combined(reports: list[AuditReport]) -> AuditReport:
    """The earliest failure on any rank. If all passed, the weakest result."""
    if failed := [(report.step or 0, number) for number, report in enumerate(reports) if not report.ok]:
        number = min(failed)[1]
        return replace(reports[number], message=f"rank {number}: {reports[number].message}", rank=number)
    weakest = min(reports, key=lambda report: (report.exact, report.replayed))
    edited = tuple(sorted({step for report in reports for step in report.edited}))
    return replace(weakest, message=f"{weakest.message}, on {counted(len(reports), 'rank')}", edited=edited)


def _ref_of_rank_0(store: Store, revision: Revision, version: Version) -> str | None:
    """None unless a replica recorded `version`."""
    rank, name = rank_of(version), split(revision)[0]
    if not rank or not rank.is_replica:
        return None
    if (main_ref := name.removesuffix(rank_ref("", rank.number))) == name:
        raise InvalidInputError(
            f"{label(revision)} belongs to a replica, whose weights are in the run of rank 0; "
            f"name it as {rank_ref('RUN', rank.number)}@{version.step}, so that rank 0 can be found"
        )
    if main_ref not in store.refs:
        raise _missing_rank_0_error(main_ref)
    return main_ref


def _replica_buffers(store: Store, version: Version, rules: Rules) -> dict[str, Any]:
    """The latest stored value of each buffer, searching back to the last snapshot."""
    buffers: dict[str, Any] = {}
    for each in store.log(version):
        if SNAPSHOT in each.attachments:
            return dict(store.get(each, attachment=SNAPSHOT, framework=rules.framework)["buffers"]) | buffers
        if BUFFERS in each.attachments:
            buffers = store.get(each, attachment=BUFFERS, framework=rules.framework) | buffers
    return buffers


def _missing_rank_0_error(ref: str) -> NotFoundError:
    return NotFoundError(
        f"this store lacks {ref}, in which rank 0 keeps the weights and gradients of all ranks; pull it"
    )


def _world_size_error(revision: Revision, rank: Rank, world: int, advice: str) -> InvalidInputError:
    return InvalidInputError(
        f"{label(revision)} was recorded by {counted(rank.world, 'rank')}, and the world size is now {world}; {advice}"
    )
