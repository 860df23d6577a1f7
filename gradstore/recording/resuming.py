"""Decide where recording starts, and check that a live state may continue an existing ref."""

import operator
import warnings
from collections.abc import Collection

from gradstore.analysis.ranks import has_shards
from gradstore.errors import ConflictError, InvalidInputError, LimitError, NoPayloadError
from gradstore.history.version import Version
from gradstore.recording import run
from gradstore.recording.replay import deviations
from gradstore.recording.restoring import rebuild
from gradstore.recording.run import Rules, State
from gradstore.recording.step import Loop
from gradstore.recording.weight_digests import differences, digest_weights, read_weight_digests
from gradstore.runs.attachments import RESUME, STATE_PARTS
from gradstore.store import Store


def starting_point(store: Store, name: str, state: State, loop: Loop) -> tuple[Version | None, int]:
    """The version that this process continues the run `name` from, if any, and the number of steps so far."""
    rank, step, rewind = loop.rank, loop.options.start_step, loop.options.rewind
    ref = rank.ref(name) if rank else name
    if name in store.refs if rank and rank.sharded else has_shards(store, name):
        raise ConflictError(f"{name!r} would name both a sharded run and a ref; record under another name")
    if loop.is_replica and step is None:
        step, rewind = _step_of_rank_0(store, name, ref, state, loop.rules), True
    head = _version_to_continue(store, name, state, loop, step, rewind) if ref in store.refs else None
    return head, operator.index(step) if step is not None else head.step if head else 0


def _version_to_continue(store: Store, name: str, state: State, loop: Loop, step: int | None, rewind: bool) -> Version:
    """The ref's head or, with `rewind`, its version at `step`. Raises ConflictError unless `state` matches it.

    If the ref lacks that step, as after a kill, the result is the last version before it, and `state` is not checked.
    """
    ref, branch = (loop.rank.ref(each) if loop.rank else each for each in (name, "branch"))
    head = version = run.recorded(store, ref)

    def conflict(cause: str, earlier: object = "STEP") -> ConflictError:
        return ConflictError(
            f"cannot resume {ref!r}: {cause}. To continue from step {head.step}, restore {name!r} first. To branch "
            f"from an earlier step, call store.set_ref({branch!r}, '{ref}@{earlier}'), then restore and record 'branch'"
        )

    if step is not None and step != head.step:
        if not rewind and step > head.step:
            raise ConflictError(
                f"cannot resume {ref!r}: it is at step {head.step}, not {step}. To continue from step {head.step}, "
                f"restore {name!r} first. To continue from step {step}, with a gap, pass rewind=True"
            )
        if not rewind:
            raise conflict(f"it is at step {head.step}, not {step}", step)
        if not (earlier := next((each for each in store.log(head) if each.step <= step), None)):
            raise conflict(f"it begins after step {step}")
        version = run.recorded(store, earlier)
    if step is not None and version.step < step:
        warnings.warn(
            f"{ref!r} lacks step {step}, so it continues from a new snapshot, after step {version.step}", stacklevel=6
        )
    elif tensor := _first_difference(store, version, state, loop):
        raise conflict(f"{tensor} is not as it was at step {version.step}")
    if version != head:
        store.set_ref(ref, version, expect=head)
    return version


def _step_of_rank_0(store: Store, rank_0_ref: str, own_ref: str, state: State, rules: Rules) -> int | None:
    """Rank 0's last step, if this replica continues from there. After a crash its own ref may end at another step."""
    if rank_0_ref not in store.refs:
        return None
    head = run.recorded(store, rank_0_ref)
    return None if own_ref in store.refs and _mismatches(store, head, state, rules, ["weights"]) else head.step


def _first_difference(store: Store, version: Version, state: State, loop: Loop) -> str | None:
    # Ranks ignore buffers: DDP gives every rank those of rank 0, and a distributed checkpoint those of any one rank.
    if wrong := _mismatches(store, version, state, loop.rules, ["weights"] if loop.rank else STATE_PARTS):
        return repr(wrong[0])
    if loop.is_replica:
        return None
    try:
        replayed = rebuild(store, version, loop.rules).state["optimizer"]
    except (NoPayloadError, InvalidInputError, LimitError):  # if replay is impossible, only the weights are compared
        return None
    found = differences(state["optimizer"], replayed)
    return f"the optimizer's {next(iter(found))!r}" if found else None


def _mismatches(store: Store, version: Version, state: State, rules: Rules, parts: Collection[str]) -> list[str]:
    expected = {part: digests for part, digests in read_weight_digests(version).items() if part in parts}
    wrong = deviations(state, expected, rules)
    if wrong and RESUME in version.attachments:  # the loop may have edited the weights after that step's update
        expected["weights"] |= digest_weights(store.get(version, attachment=RESUME)["edits"], rules.measure)
        wrong = deviations(state, expected, rules)
    return list(wrong)
