"""Compare two runs' versions of one step, and tell which part of the step differed first."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from gradstore.analysis.arguments import Span
from gradstore.analysis.distances import Tolerance
from gradstore.analysis.divergence import MAX_SETTING_LENGTH, Cause, Divergence
from gradstore.analysis.noise import THRESHOLD, Noise
from gradstore.analysis.stored_value import StoredValue
from gradstore.errors import NoPayloadError
from gradstore.history.node import Node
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

_SCALER_SETTINGS = ("given/grad_scale", "given/found_inf")
_GROUP_WEIGHTS = r"given/groups/\d+/params"


class StepComparison:
    """The runs must agree on all earlier steps."""

    def __init__(
        self,
        spans: Sequence[Span],
        nodes: Sequence[Node],
        tolerance: Tolerance,
        noise: Noise | None,
        rounded_since: dict[str, int],
    ) -> None:
        """With `noise`, the third span and node are the noise run's.

        `rounded_since` has the first step at which each gradient had other bits, and this step is added to it.
        """
        self._spans, self.nodes, self._step = spans[:2], nodes[:2], nodes[0].step
        self._tolerance, self._noise, self._rounded_since = tolerance, noise, rounded_since
        self._all_runs = list(zip(spans, nodes, strict=True))
        self._ratios: dict[str, float] = {}
        self.missing: list[str] = []
        """The weights that have a gradient in only one of the runs."""
        self.drifted_since: int | None = None
        """If only weights differ, and their gradients have differed within the tolerance, the first step of that."""
        self._values = self._stored(None)
        self._digests = list(map(stored_weight_digests, self.nodes)) if all(map(is_recorded, self.nodes)) else []
        names = [set(each["weights"]) for each in self._digests] or [set(value.names) for value in self._values]
        self._is_same_model, self._shared_names = names[0] == names[1], names[0] & names[1]
        self.shares_tensors = bool(self._shared_names)

    def divergence(self, agreed: int | None) -> Divergence | None:
        tensors = self._differing_gradients() + self._differing_user_attachments()
        if not self._digests:
            return Divergence(self._step, tensors, None, {}, agreed, ratios=self._ratios) if tensors else None
        weights, buffers = self._differing_state("weights"), self._differing_state("buffers")
        if not self._both_have(SETTINGS):  # a run begins here, so there was no update
            state = weights + buffers
            return Divergence(self._step, state, "initial weights", {}, agreed) if state else None

        calls = range(min(call_count(node.attachments) for node in self.nodes))
        updates = [self._stored(numbered(SETTINGS, call)) for call in calls]  # one for each optimizer
        has_all_gradients = self._is_same_model and all(each.scalar("whole") for each in updates[0])
        if has_all_gradients:  # a gradient that one run lacks was then really None, and not just unrecorded
            self.missing = _unshared(*self._values)
            tensors += self.missing
        differing = [(call, name) for call in calls for name in self._differing(*updates[call])]
        unshared = [(call, name) for call in calls for name in _unshared(*updates[call])]
        settings = [(call, name) for call, name in differing + unshared if name.split("/")[0] == "given"]
        settings = [(call, name) for call, name in settings if not (self._noise and name in _SCALER_SETTINGS)]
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
        elif settings_differ and self._follow_update(tensors, updates, min(settings)[0]):
            cause, tensors = "settings", weights
        elif tensors or (not self._noise and any(re.match("closure/.*/gradients/", name) for _, name in differing)):
            cause, tensors = "gradients" if can_tell else None, tensors or weights
        elif settings_differ or (settings and weights):
            cause, tensors = "settings", weights
        elif edited := [name for call in calls[1:] for name in self._differing_edits(call, has_all_gradients)]:
            cause, tensors = "edit" if previous_agreed else None, edited
        elif weights and all(name in self._rounded_since for name in weights):
            cause, tensors = "gradients" if can_tell else None, weights
            self.drifted_since = min(self._rounded_since[name] for name in weights)
        elif weights:
            cause, tensors = (
                "update" if can_tell else None,
                [name for name in weights if name not in self._rounded_since],
            )
        else:
            cause, tensors = "buffers", buffers
        values = {
            entry_name(call, name.removeprefix("given/")): (_setting(a, name), _setting(b, name))
            for call, name in settings
            for a, b in [updates[call]]
        }
        return Divergence(self._step, tensors, cause, values, agreed, ratios=self._ratios)

    def _follow_update(self, gradients: list[str], updates: list[list[StoredValue]], call: int) -> bool:
        """Whether all these gradients are for later updates of the step, and so may come from this one's weights."""
        settings = (own[0] for own in updates[: call + 1])
        groups = (each.scalar(name) for each in settings for name in each.names if re.fullmatch(_GROUP_WEIGHTS, name))
        return call + 1 < len(updates) and set("\0".join(map(str, groups)).split("\0")).isdisjoint(gradients)

    def _differing_gradients(self) -> list[str]:
        a, b = self._values
        if self._noise:
            scales = [
                _loss_scale(self._value_of(*run, SETTINGS)) if SETTINGS in run[1].attachments else 1.0
                for run in self._all_runs
            ]
            self._ratios = self._noise.ratios([self._value_of(*run, None) for run in self._all_runs], scales)
            return [name for name, ratio in self._ratios.items() if ratio > THRESHOLD]
        if not self._tolerance.is_exact:
            for name in (name for name in a.names if name in b.names and a.identity(name) != b.identity(name)):
                self._rounded_since.setdefault(name, self._step)
        return self._differing(a, b)

    def _both_have(self, attachment: str) -> bool:
        return all(attachment in node.attachments for node in self.nodes)

    def _stored(self, attachment: str | None) -> list[StoredValue]:
        return [self._value_of(*run, attachment) for run in self._all_runs[:2]]

    def _value_of(self, span: Span, node: Node, attachment: str | None) -> StoredValue:
        return StoredValue(span.context, node, f"{span.where}@{self._step}", attachment)

    def _differing(self, a: StoredValue, b: StoredValue) -> list[str]:
        if a.content.digest == b.content.digest:
            return []
        return self._tolerance.differing(a, b, [name for name in a.names if name in b.names])

    def _differing_user_attachments(self) -> list[str]:
        """The differing leaves of the attachments that the user chained to the history digest."""
        a, b = (node.fields.get("attachments", {}) for node in self.nodes)
        reserved = (SETTINGS, WEIGHT_DIGESTS, EDITS) if any(map(is_recorded, self.nodes)) else ()
        shared = [name for name in a if name in b and re.sub(r"\.\d+$", "", name) not in reserved]
        chained = [name for name in shared if a[name].get("chained") and b[name].get("chained")]
        return [f"{attachment}:{name}" for attachment in chained for name in self._differing(*self._stored(attachment))]

    def _differing_state(self, part: str) -> list[str]:
        """The "weights" or "buffers" that differ. A tolerance applies to snapshots, or else to the sampled values."""
        a, b = (digests[part] for digests in self._digests)
        if self._noise:  # buffers are left out, since they follow the size of a micro-batch
            third = self._all_runs[2][1]
            is_judged = part == "weights" and is_recorded(third)
            return (
                self._noise.weights_standing_out([a, b, stored_weight_digests(third)[part]], self._values)
                if is_judged
                else []
            )
        order = dict.fromkeys([*self._values[0].names, *a])  # the digests are sorted, and gradients in model order
        names = [name for name in order if name in a and name in b and a[name][0] != b[name][0]]
        if names and not self._tolerance.is_exact and self._both_have(SNAPSHOT):
            x, y = self._stored(SNAPSHOT)
            paths = {f"{part}/{name}": name for name in names}
            if all(path in x.names and path in y.names for path in paths):
                return [paths[path] for path in self._tolerance.differing(x, y, list(paths))]
        return [name for name in names if self._tolerance.samples_differ(a[name][1], b[name][1])]

    def _differing_edits(self, call: int, has_all_gradients: bool) -> list[str]:
        if self._noise:  # an edit of rounded weights is rounded too, and its result is judged with the weights
            return []
        if self._both_have(attachment := numbered(EDITS, call)):
            edits = self._stored(attachment)
            edited = self._differing(*edits) + _unshared(*edits)
        else:
            contents = [node.attachments[attachment] for node in self.nodes if attachment in node.attachments]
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


def _loss_scale(settings: StoredValue) -> float:
    """A fused optimizer gets its gradients with a GradScaler's factor still in them."""
    name = _SCALER_SETTINGS[0]
    return (name in settings.tensors and settings.summary(name).max_abs) or 1.0
