"""`diverge`: find the first step at which two runs differ and, for recorded runs, the cause."""

import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal

from gradstore.analysis.arguments import Span, span_of
from gradstore.analysis.distances import Tolerance
from gradstore.analysis.stored_value import StoredValue
from gradstore.errors import InvalidInputError, NoPayloadError
from gradstore.history.ancestry import at_height, oldest_where, onward, shared_length
from gradstore.history.node import Node
from gradstore.history.revisions import Revision
from gradstore.history.walk import Progress, check_progress
from gradstore.runs.attachments import (
    EDITS,
    SETTINGS,
    SNAPSHOT,
    WEIGHT_DIGESTS,
    call_count,
    entry_name,
    is_recorded,
    numbered,
    stored_weight_digests,
)
from gradstore.runtime.forks import no_fork
from gradstore.runtime.text import as_text, listed, shortened
from gradstore.store import Store

MAX_SETTING_LENGTH = 60

Cause = Literal["initial weights", "edit", "gradients", "settings", "update", "buffers"]

_MESSAGES: dict[Cause | None, str] = {
    None: "{} differ{}",
    "initial weights": "the initial state differs, in {}",
    "edit": "{} had been changed outside the optimizer",
    "gradients": "equal weights gave different gradients, in {}",
    "update": "equal gradients and settings gave a different update, in {}",
    "buffers": "the weights and gradients agree, but the buffers differ, in {}",
}


@dataclass(frozen=True, slots=True)
class Divergence:
    """The first step at which two runs differ."""

    step: int
    tensors: list[str]
    """The tensors that differ. For the causes "settings" and "update", these are the weights after the step."""
    cause: Cause | None
    """What differed first. None unless `record` wrote both runs, with every step and every gradient."""
    settings: dict[str, tuple[Any, Any]]
    """The optimizer's settings that differ at this step, with each run's value."""
    agreed: int | None
    """The last earlier step that both runs have."""

    @property
    def message(self) -> str:
        changes = [f"{name} is {_setting_text(a)} and {_setting_text(b)}" for name, (a, b) in self.settings.items()]
        if self.cause == "settings":
            text = f"the optimizer's settings differ: {listed(changes)}"
        else:
            text = _MESSAGES[self.cause].format(listed(list(map(repr, self.tensors))), "s" * (len(self.tensors) == 1))
            text += f"; the settings differ too: {listed(changes)}" if changes else ""
        if self.agreed is not None and self.agreed < self.step - 1:
            text += f"; the last earlier step that both runs have is {self.agreed}"
        return f"step {self.step}: {text}"

    def __str__(self) -> str:
        return self.message


def diverge(
    store: Store,
    a: Revision,
    b: Revision,
    *,
    other: Store | None = None,
    rtol: float = 0.0,
    atol: float = 0.0,
    progress: Progress | None = None,
) -> Divergence | None:
    """Return the first step at which runs `a` and `b` differ, or None if they never do.

    `other` is the store of `b`, if it is not `store`. Only the steps and tensors that both runs have are compared,
    and InvalidInputError is raised if there are none. Without a tolerance, only digests are read. With one, tensors
    are decoded, and values x and y agree if `|x - y| <= atol + rtol * max(|x|, |y|)`.

        print(tl.diverge(store, "good", "bad"))  # step 25: equal weights gave different gradients, in 'fc1.weight'
    """
    check_progress(progress)
    tolerance = Tolerance(rtol, atol)
    spans = span_of(store, a), span_of(store if other is None else other, b)
    found = None
    with no_fork():
        height = shared_length(spans[0].head, spans[1].head, attrgetter("history"))
        agreed = at_height(spans[0].head, height - 1).step if height else None
        for nodes in _shared_steps(*spans, height):
            comparison = _StepComparison(spans, nodes, tolerance)
            if found := comparison.divergence(agreed):
                break
            agreed = nodes[0].step if comparison.shares_tensors else agreed
            if progress:
                progress(nodes[0].step, min(span.head.step for span in spans))
    if not found and agreed is None:
        raise InvalidInputError(f"{spans[0].where} and {spans[1].where} have no tensor in common at any shared step")
    if tolerance.unproven:
        warnings.warn(
            f"some tensors, such as {min(tolerance.unproven)!r}, have no exact payload, so a small difference beyond "
            f"the tolerance may have been missed {'before that step' if found else 'in these runs'}",
            stacklevel=2,
        )
    if agreed is None and (partial := [span.where for span in spans if span.height]):
        warnings.warn(f"{partial[0]} is partial, so the runs may have diverged earlier", stacklevel=2)
    return found


def _shared_steps(a: Span, b: Span, height: int) -> Iterator[tuple[Node, Node]]:
    """The pairs of versions that have the same step, from `height` up."""
    xs, ys = onward(a.head, max(height, a.height)), onward(b.head, max(height, b.height))
    x, y = next(xs, None), next(ys, None)
    if x and y and x.step != y.step:  # skip ahead: a run that was resumed under a new name begins much later
        start = max(x.step, y.step)
        xs, ys = (onward(run.head, oldest_where(run.head, lambda each: each.step >= start).height) for run in (a, b))
        x, y = next(xs, None), next(ys, None)
    while x and y:
        if x.step == y.step:
            yield x, y
        step = min(x.step, y.step)
        x = next(xs, None) if x.step == step else x
        y = next(ys, None) if y.step == step else y


class _StepComparison:
    """Compares the two runs' versions of one step, given that the runs agree on all earlier steps."""

    def __init__(self, spans: tuple[Span, Span], nodes: tuple[Node, Node], tolerance: Tolerance) -> None:
        self._spans, self._nodes, self._tolerance, self._step = spans, nodes, tolerance, nodes[0].step
        self._values = self._stored(None)
        self._digests = list(map(stored_weight_digests, nodes)) if all(map(is_recorded, nodes)) else []
        names = [set(each["weights"]) for each in self._digests] or [set(value.names) for value in self._values]
        self._is_same_model, self._shared_names = names[0] == names[1], names[0] & names[1]
        self.shares_tensors = bool(self._shared_names)

    def divergence(self, agreed: int | None) -> Divergence | None:
        tensors = self._differing(*self._values) + self._differing_user_attachments()
        if not self._digests:
            return Divergence(self._step, tensors, None, {}, agreed) if tensors else None
        weights, buffers = self._differing_state("weights"), self._differing_state("buffers")
        if not self._both_have(SETTINGS):  # a run begins here, so there was no update
            state = weights + buffers
            return Divergence(self._step, state, "initial weights", {}, agreed) if state else None

        calls = range(min(call_count(node.attachments) for node in self._nodes))
        updates = [self._stored(numbered(SETTINGS, call)) for call in calls]  # one for each optimizer
        has_all_gradients = self._is_same_model and all(each.scalar("whole") for each in updates[0])
        if has_all_gradients:  # a gradient that one run lacks was then really None, and not just unrecorded
            tensors += _unshared(*self._values)
        differing = [(call, name) for call in calls for name in self._differing(*updates[call])]
        unshared = [(call, name) for call in calls for name in _unshared(*updates[call])]
        settings = [(call, name) for call, name in differing + unshared if name.split("/")[0] == "given"]
        # With a tolerance, a flag such as `fused` or `foreach` only explains the rounding, and is not a difference.
        settings_differ = any(
            self._tolerance.is_exact or all(_is_number(each, name) for each in updates[call]) for call, name in settings
        )
        if not (tensors or settings_differ or weights or buffers):
            return None
        previous_agreed = agreed == self._step - 1
        can_tell = previous_agreed and has_all_gradients
        cause: Cause | None
        if previous_agreed and (edited := self._differing_edits(0, has_all_gradients)):
            cause, tensors = "edit", edited
        elif tensors or any(name.startswith("closure/") and "/gradients/" in name for _, name in differing):
            cause, tensors = "gradients" if can_tell else None, tensors or weights
        elif settings_differ or (settings and weights):
            cause, tensors = "settings", weights
        elif edited := [name for call in calls[1:] for name in self._differing_edits(call, has_all_gradients)]:
            cause, tensors = "edit" if previous_agreed else None, edited
        else:
            cause, tensors = ("update" if can_tell else None, weights) if weights else ("buffers", buffers)
        values = {
            entry_name(call, name.removeprefix("given/")): (_setting(a, name), _setting(b, name))
            for call, name in settings
            for a, b in [updates[call]]
        }
        return Divergence(self._step, tensors, cause, values, agreed)

    def _both_have(self, attachment: str) -> bool:
        return all(attachment in node.attachments for node in self._nodes)

    def _stored(self, attachment: str | None) -> list[StoredValue]:
        pairs = zip(self._spans, self._nodes, strict=True)
        return [StoredValue(span.context, node, f"{span.where}@{self._step}", attachment) for span, node in pairs]

    def _differing(self, a: StoredValue, b: StoredValue) -> list[str]:
        if a.content.digest == b.content.digest:
            return []
        return self._tolerance.differing(a, b, [name for name in a.names if name in b.names])

    def _differing_user_attachments(self) -> list[str]:
        """The differing leaves of the attachments that the user chained to the history digest."""
        a, b = (node.fields.get("attachments", {}) for node in self._nodes)
        reserved = (SETTINGS, WEIGHT_DIGESTS, EDITS) if any(map(is_recorded, self._nodes)) else ()
        shared = [name for name in a if name in b and re.sub(r"\.\d+$", "", name) not in reserved]
        chained = [name for name in shared if a[name].get("chained") and b[name].get("chained")]
        return [f"{attachment}:{name}" for attachment in chained for name in self._differing(*self._stored(attachment))]

    def _differing_state(self, part: str) -> list[str]:
        """The "weights" or "buffers" that differ. A tolerance applies to snapshots, or else to the sampled values."""
        a, b = (digests[part] for digests in self._digests)
        order = dict.fromkeys([*self._values[0].names, *a])  # the digests are sorted, and gradients in model order
        names = [name for name in order if name in a and name in b and a[name][0] != b[name][0]]
        if names and not self._tolerance.is_exact and self._both_have(SNAPSHOT):
            x, y = self._stored(SNAPSHOT)
            paths = {f"{part}/{name}": name for name in names}
            if all(path in x.names and path in y.names for path in paths):
                return [paths[path] for path in self._tolerance.differing(x, y, list(paths))]
        return [name for name in names if self._tolerance.samples_differ(a[name][1], b[name][1])]

    def _differing_edits(self, call: int, has_all_gradients: bool) -> list[str]:
        if self._both_have(attachment := numbered(EDITS, call)):
            edits = self._stored(attachment)
            edited = self._differing(*edits) + _unshared(*edits)
        else:
            contents = [node.attachments[attachment] for node in self._nodes if attachment in node.attachments]
            edited = [name for content in contents for name in content.schema.names]
        return [name for name in edited if has_all_gradients or name in self._shared_names]


def _unshared(a: StoredValue, b: StoredValue) -> list[str]:
    return [name for one, other in ((a, b), (b, a)) for name in one.names if name not in other.names]


def _is_number(settings: StoredValue, name: str) -> bool:
    return name in settings.tensors or type(settings.scalar(name)) in (int, float)


def _setting(settings: StoredValue, name: str) -> Any:
    if name not in settings.tensors:
        return settings.scalar(name)
    with suppress(NoPayloadError):
        if settings.spec(name).nbytes <= MAX_SETTING_LENGTH:  # such as a learning rate that is a tensor
            return settings.load([name])[name].tolist()
    return str(settings.spec(name))


def _setting_text(value: Any) -> str:
    return shortened(as_text(value).replace("\0", ", "), MAX_SETTING_LENGTH)  # NUL separates a group's parameter names
