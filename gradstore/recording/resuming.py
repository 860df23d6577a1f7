"""Decide whether a live state may go on recording onto an existing ref."""

from contextlib import suppress

from gradstore.errors import ConflictError, InvalidInputError, NoPayloadError
from gradstore.history.version import Version
from gradstore.recording import run
from gradstore.recording.following import deviations, read_marks
from gradstore.recording.marks import differences, take_marks
from gradstore.recording.restoring import rebuild
from gradstore.recording.run import Rules, State
from gradstore.store import Store


def resume_point(store: Store, ref: str, state: State, rules: Rules, step: int | None, rewind: bool) -> Version:
    """The version that `state` is the state of: the ref's head or, with `rewind`, the one at `step`."""
    head = point = run.recorded(store, ref)
    if step is not None and step != head.step:
        if not rewind:
            raise _conflict(ref, head, f"it is at step {head.step}, not {step}", step)
        point = run.recorded(store, f"{ref}@{step}")
    if name := _first_difference(store, point, state, rules):
        raise _conflict(ref, head, f"{name} is not as it was at step {point.step}", None)
    if point != head:
        store.set_ref(ref, point, expect=head)
    return point


def _first_difference(store: Store, version: Version, state: State, rules: Rules) -> str | None:
    marks = read_marks(store, version)
    wrong = deviations(state, marks)
    if wrong and run.RESUME in version.attachments:  # the loop may have changed them after that update
        marks["weights"] |= take_marks(store.get(version, attachment=run.RESUME)["edits"])
        wrong = deviations(state, marks)
    if wrong:
        return repr(next(iter(wrong)))
    with suppress(NoPayloadError, InvalidInputError):  # where it cannot be replayed, the weights have to do
        if found := differences(state["optimizer"], rebuild(store, version, rules).state["optimizer"]):
            return f"the optimizer's {next(iter(found))!r}"
    return None


def _conflict(ref: str, head: Version, cause: str, step: int | None) -> ConflictError:
    earlier = f"{ref}@{'STEP' if step is None else step}"
    return ConflictError(
        f"cannot resume {ref!r}: {cause}. To go on from step {head.step}, restore {ref!r} first. To branch from an "
        f"earlier step, call store.set_ref('branch', '{earlier}'), then restore and record 'branch'"
    )
