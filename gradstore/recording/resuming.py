"""Decide whether a live state may go on recording onto an existing ref."""

import operator
import warnings

from gradstore.analysis.ranks import has_shards
from gradstore.errors import ConflictError, InvalidInputError, LimitError, NoPayloadError
from gradstore.history.version import Version
from gradstore.recording import run
from gradstore.recording.following import deviations
from gradstore.recording.options import Options
from gradstore.recording.restoring import rebuild
from gradstore.recording.run import Rules, State
from gradstore.recording.weight_digests import differences, digest_weights, read_weight_digests
from gradstore.runs.ranks import Rank
from gradstore.store import Store


def starting_point(
    store: Store, name: str, state: State, rules: Rules, options: Options, rank: Rank | None
) -> tuple[Version | None, int]:
    """The version that this process's ref of the run `name` goes on from, if any, and the number of steps so far."""
    ref, step, rewind = rank.ref(name) if rank else name, options.start_step, options.rewind
    if name in store.refs if rank and rank.sharded else has_shards(store, name):
        raise ConflictError(f"{name!r} would name both a sharded run and a ref; record under another name")
    if rank and rank.is_replica and step is None:
        step, rewind = _replica_step(store, name, ref, state, rules), True
    head = _resume_point(store, name, state, rules, step, rewind, rank) if ref in store.refs else None
    return head, operator.index(step) if step is not None else head.step if head else 0


def _resume_point(
    store: Store, name: str, state: State, rules: Rules, step: int | None, rewind: bool, rank: Rank | None
) -> Version:
    """The version to go on from: the ref's head or, with `rewind`, the one at `step`. `state` must be its state.

    Where a rewind finds no such step, as after a kill, it is the last before that. Then the run needs a new snapshot.
    """
    ref, branch = (rank.ref(each) if rank else each for each in (name, "branch"))
    head = point = run.recorded(store, ref)

    def conflict(cause: str, earlier: object = "STEP") -> ConflictError:
        return ConflictError(
            f"cannot resume {ref!r}: {cause}. To go on from step {head.step}, restore {name!r} first. To branch from "
            f"an earlier step, call store.set_ref({branch!r}, '{ref}@{earlier}'), then restore and record 'branch'"
        )

    if step is not None and step != head.step:
        if not rewind and step > head.step:
            raise ConflictError(
                f"cannot resume {ref!r}: it is at step {head.step}, not {step}. To go on from step {head.step}, "
                f"restore {name!r} first. To go on from step {step}, with a gap, pass rewind=True"
            )
        if not rewind:
            raise conflict(f"it is at step {head.step}, not {step}", step)
        if not (earlier := next((each for each in store.log(head) if each.step <= step), None)):
            raise conflict(f"it begins after step {step}")
        point = run.recorded(store, earlier)
    if step is not None and point.step < step:
        warnings.warn(
            f"{ref!r} lacks step {step}, so it goes on from a new snapshot, after step {point.step}", stacklevel=6
        )
    elif tensor := _first_difference(store, point, state, rules, rank):
        raise conflict(f"{tensor} is not as it was at step {point.step}")
    if point != head:
        store.set_ref(ref, point, expect=head)
    return point


def _replica_step(store: Store, first: str, own: str, state: State, rules: Rules) -> int | None:
    """The step of rank 0's ref, `first`, if a replica goes on from there. After a crash its own may end elsewhere."""
    if first not in store.refs:
        return None
    head = run.recorded(store, first)
    return head.step if own not in store.refs or not _wrong_tensors(store, head, state, rules, ["weights"]) else None


def _first_difference(store: Store, version: Version, state: State, rules: Rules, rank: Rank | None) -> str | None:
    # DDP gives every rank the buffers of rank 0, and a distributed checkpoint those of any one rank.
    if wrong := _wrong_tensors(store, version, state, rules, ["weights"] if rank else ["weights", "buffers"]):
        return repr(wrong[0])
    if rank and rank.is_replica:
        return None
    try:
        replayed = rebuild(store, version, rules).state["optimizer"]
    except (NoPayloadError, InvalidInputError, LimitError):  # if replay is impossible, only the weights are compared
        return None
    found = differences(state["optimizer"], replayed)
    return f"the optimizer's {next(iter(found))!r}" if found else None


def _wrong_tensors(store: Store, version: Version, state: State, rules: Rules, parts: list[str]) -> list[str]:
    marks = {part: each for part, each in read_weight_digests(version).items() if part in parts}
    wrong = deviations(state, marks, rules)
    if wrong and run.RESUME in version.attachments:  # the loop may have changed them after that update
        marks["weights"] |= digest_weights(store.get(version, attachment=run.RESUME)["edits"], rules.measure)
        wrong = deviations(state, marks, rules)
    return list(wrong)
