"""Decide where recording starts, and check that a live state may continue an existing ref."""

import operator
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import chain, dropwhile, takewhile
from typing import NamedTuple

from gradstore.analysis.ranks import has_shards
from gradstore.errors import ConflictError, InvalidInputError, LimitError, NoPayloadError, ReplayError
from gradstore.history.ancestry import shared_length
from gradstore.history.version import Version, node_of
from gradstore.recording import run
from gradstore.recording.entry_digests import entries_of
from gradstore.recording.loop import Loop
from gradstore.recording.replay import deviations
from gradstore.recording.restoring import load_resume_edits, read_resume_point, rebuild
from gradstore.recording.run import Rules, State
from gradstore.recording.weight_digests import (
    WeightDigest,
    changed_names,
    differences,
    digest_weights,
    read_weight_digests,
)
from gradstore.runs.attachments import OPTIMIZER, RESUME, STATE_PARTS, is_recorded
from gradstore.store import Store

MAX_CANDIDATES = 16
"""How many steps with equal weights `resume` tries. A rate of 0, or a GradScaler, leaves the weights as they were."""


class Start(NamedTuple):
    step: int
    """The number of steps so far."""
    head: Version | None = None
    """The version that this process continues from."""
    restored: State | None = None
    """What a restore of `head` gives, if `head` is at `step` and can be replayed."""


def starting_point(store: Store, name: str, state: State, loop: Loop) -> Start:
    """Where this process continues the run `name`."""
    rank, step, rewind = loop.rank, loop.options.start_step, loop.options.rewind
    ref = rank.ref(name) if rank else name
    if name in store.refs if rank and rank.sharded else has_shards(store, name):
        raise ConflictError(f"{name!r} would name both a sharded run and a ref; record under another name")
    if loop.options.resume and step is None:
        return _search(store, name, state, loop) if ref in store.refs else Start(_counted_steps(state))
    if loop.is_replica and step is None:
        step, rewind = _step_of_rank_0(store, name, ref, state, loop.rules), True
    step = None if step is None else operator.index(step)
    return _continue(store, name, state, loop, step, rewind) if ref in store.refs else Start(step or 0)


def _search(store: Store, name: str, state: State, loop: Loop) -> Start:
    """Rewind the ref to the step that has this state, even an abandoned one. If none has, continue after its head."""
    head = run.recorded(store, ref := loop.rank.ref(name) if loop.rank else name)
    counted = _counted_steps(state)
    if start := _matching_start(store, name, state, loop, head, counted):
        if start.head and start.head != head and not start.head.parents:
            loop.warn(
                f"{ref!r} starts again from step {start.step}, so its steps up to {head.step} are abandoned, on its "
                "remote too. If the script should have loaded a checkpoint, stop it and resume from that"
            )
        return start
    step = max(head.step + 1, counted)
    loop.warn(
        f"no step of {ref!r} has these weights and this optimizer state, so the run continues after its step "
        f"{head.step} with a new snapshot, as step {step}"
        + ". The optimizer has no step count, so that number may be too low" * (not counted)
        + ". Under `gradstore run`, that snapshot has the buffers of the next forward pass" * bool(state["buffers"])
    )
    return Start(step, head)


def _matching_start(store: Store, name: str, state: State, loop: Loop, head: Version, counted: int) -> Start | None:
    """Look for `state` in the history of `head`, and then in abandoned branches. Steps near `counted` come first."""
    abandoned = (each for each in map(store.info, store.heads) if _is_branch_of(each, head))
    for tip in chain([head], abandoned):
        steps = _steps_with_weights(store, tip, state, loop.rules)
        for step in sorted(steps, key=lambda each: abs(each - counted))[:MAX_CANDIDATES]:
            with suppress(ConflictError):
                return _continue(store, name, state, loop, step, rewind=True, tip=tip)
    return None


def _is_branch_of(tip: Version, head: Version) -> bool:
    """Whether `tip` is a recorded step whose history shares a version with that of `head`."""
    return is_recorded(node_of(tip)) and shared_length(node_of(tip), node_of(head), lambda each: each.link) > 0


def _steps_with_weights(store: Store, head: Version, state: State, rules: Rules) -> list[int]:
    """The newest step whose weights equal those of `state`, and the steps just before it that have them too."""
    live = digest_weights(state["weights"], rules.measure)

    def matches(version: Version) -> bool:
        recorded = read_weight_digests(version)["weights"]
        return not changed_names(live, recorded) or not changed_names(live, recorded | _edits(store, version, rules))

    return [each.step for each in takewhile(matches, dropwhile(lambda each: not matches(each), store.log(head)))]


def _counted_steps(state: State) -> int:
    """The number of updates that the optimizer has counted, as Adam does; 0 if it counts none."""
    counts = [0]
    for entry in entries_of(state["optimizer"]).values():
        with suppress(TypeError, ValueError):  # an optimizer may keep anything under that key
            counts.append(int(entry.get("step", 0)) if isinstance(entry, Mapping) else 0)
    return max(counts)


def _continue(
    store: Store, name: str, state: State, loop: Loop, step: int | None, rewind: bool, tip: Version | None = None
) -> Start:
    """The ref's head or, with `rewind`, its version at `step`. Raises ConflictError unless `state` matches it.

    If the ref lacks that step, as after a kill, the result is the last version before it, and `state` is not checked.
    With `tip`, the version is taken from that history, and the ref moves there.
    """
    ref, branch = (loop.rank.ref(each) if loop.rank else each for each in (name, "branch"))
    current = run.recorded(store, ref)
    head = version = tip or current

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
    # DDP gives every rank the buffers of rank 0, and a distributed checkpoint those of any one rank. `gradstore run`
    # resumes after a forward pass, which has changed them.
    parts = ["weights"] if loop.rank or loop.options.resume else STATE_PARTS
    restored = None
    if step is not None and version.step < step:
        warnings.warn(
            f"{ref!r} lacks step {step}, so it continues from a new snapshot, after step {version.step}", stacklevel=6
        )
    elif wrong := _mismatches(store, version, state, loop.rules, parts):
        raise conflict(f"{wrong[0]!r} is not as it was at step {version.step}")
    elif not loop.is_replica:
        with suppress(NoPayloadError, InvalidInputError, LimitError, ReplayError):  # then only the weights are compared
            restored = rebuild(store, version, loop.rules).state
        if restored and (wrong := _optimizer_mismatches(store, version, state, restored, loop.rules)):
            raise conflict(f"the optimizer's {wrong[0]!r} is not as it was at step {version.step}")
    if version != current:
        store.set_ref(ref, version, expect=current)
    return Start(version.step if step is None else step, version, restored)


def _step_of_rank_0(store: Store, rank_0_ref: str, own_ref: str, state: State, rules: Rules) -> int | None:
    """Rank 0's last step, if this replica continues from there. After a crash its own ref may end at another step."""
    if rank_0_ref not in store.refs:
        return None
    head = run.recorded(store, rank_0_ref)
    return None if own_ref in store.refs and _mismatches(store, head, state, rules, ["weights"]) else head.step


def _optimizer_mismatches(store: Store, version: Version, state: State, restored: State, rules: Rules) -> list[str]:
    """The optimizer may be as it was just after the step's update, or at the end of that iteration."""

    def mismatches(expected: State) -> list[str]:
        live, recorded = (entries_of(each["optimizer"]) for each in (state, expected))
        names = [name for name in {**live, **recorded} if not rules.is_setting(name)]
        # Format 1 has no entries for an optimizer's attributes.
        names = [name for name in names if name in recorded or "#" not in name or OPTIMIZER in version.attachments]
        return list(differences(*({name: each[name] for name in names if name in each} for each in (live, recorded))))

    if (wrong := mismatches(restored)) and RESUME in version.attachments:
        at_end: State = restored | {"weights": {}}
        load_resume_edits(at_end, read_resume_point(store, version, (), rules))
        return mismatches(at_end)
    return wrong


def _mismatches(store: Store, version: Version, state: State, rules: Rules, parts: Collection[str]) -> list[str]:
    expected = {part: digests for part, digests in read_weight_digests(version).items() if part in parts}
    wrong = deviations(state, expected, rules)
    if wrong and (edits := _edits(store, version, rules)):
        expected["weights"] |= edits
        wrong = deviations(state, expected, rules)
    return list(wrong)


def _edits(store: Store, version: Version, rules: Rules) -> dict[str, WeightDigest]:
    """Digests of the weights that the loop edited after the step's update. Only an unexpired resume point has any."""
    if RESUME in version.attachments:
        with suppress(NoPayloadError):
            return dict(digest_weights(store.get(version, attachment=RESUME)["edits"], rules.measure))
    return {}
