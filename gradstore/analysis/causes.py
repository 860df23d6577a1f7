"""Compare two versions of one step and, for recorded runs, say what differed first."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from gradstore.analysis.sides import Side
from gradstore.analysis.span import Span
from gradstore.analysis.tolerance import Tolerance
from gradstore.errors import NoPayloadError
from gradstore.history.node import Node
from gradstore.runs.attachments import EDITS, SETTINGS, SNAPSHOT, WEIGHT_DIGESTS, is_recorded, stored_weight_digests
from gradstore.runtime.text import as_text, listed, shortened

MAX_SETTING_LENGTH = 60

Cause = Literal["initial weights", "edit", "gradients", "settings", "update", "buffers"]

_PHRASES: dict[Cause | None, str] = {
    None: "{} differ{}",
    "initial weights": "the initial state differs, in {}",
    "edit": "{} had been changed outside the optimizer",
    "gradients": "equal weights gave different gradients, in {}",
    "update": "equal gradients and settings gave a different update, in {}",
    "buffers": "the weights and gradients agree, but the buffers differ, in {}",
}


@dataclass(frozen=True, slots=True)
class Divergence:
    """Where two runs part."""

    step: int
    tensors: list[str]
    """The names of those that differ there; for the causes `settings` and `update`, of the weights after it."""
    cause: Cause | None
    """What differed first. It is None unless both runs were recorded, and closely enough to tell."""
    settings: dict[str, tuple[Any, Any]]
    """The optimizer's settings that differ at this step, with each run's value."""
    agreed: int | None
    """The last step before it that both runs have."""

    @property
    def message(self) -> str:
        changes = [f"{name} is {_brief(a)} and {_brief(b)}" for name, (a, b) in self.settings.items()]
        if self.cause == "settings":
            text = f"the optimizer's settings differ: {listed(changes)}"
        else:
            text = _PHRASES[self.cause].format(listed(list(map(repr, self.tensors))), "s" * (len(self.tensors) == 1))
            text += f"; the settings differ too: {listed(changes)}" if changes else ""
        is_gap = self.agreed is not None and self.agreed < self.step - 1
        return f"step {self.step}: {text}" + (f"; the last step that both have before it is {self.agreed}" * is_gap)

    def __str__(self) -> str:
        return self.message


def _brief(value: Any) -> str:
    return shortened(as_text(value).replace("\0", ", "), MAX_SETTING_LENGTH)  # NUL joins a group's parameters


class StepComparison:
    """Two versions of one step, of runs that agree on all that they share before it."""

    def __init__(self, ours: Span, theirs: Span, a: Node, b: Node, tolerance: Tolerance) -> None:
        self._runs, self._nodes, self._tolerance = (ours, theirs), (a, b), tolerance
        self._step = a.step
        self._values = self._sides(None)
        self._is_recorded = is_recorded(a) and is_recorded(b)
        names = self._marks("weights") if self._is_recorded else [side.names for side in self._values]
        self._is_one_model = set(names[0]) == set(names[1])
        self.has_overlap = any(name in names[1] for name in names[0])

    def divergence(self, agreed: int | None) -> Divergence | None:
        tensors = self._differing(*self._values) + self._differing_attachments()
        if not self._is_recorded:
            return Divergence(self._step, tensors, None, {}, agreed) if tensors else None
        weights, buffers = self._differing_marks("weights"), self._differing_marks("buffers")
        if not self._both_have(SETTINGS):  # a run begins here
            state = weights + buffers
            return Divergence(self._step, state, "initial weights", {}, agreed) if state else None

        a, b = self._sides(SETTINGS)
        is_whole = self._is_one_model and all("whole" in side.names and side.scalar("whole") for side in (a, b))
        if is_whole:  # then a gradient that one run lacks is no gap in its record
            tensors += self._unshared(*self._values)
        settings = [name for name in self._differing(a, b) + self._unshared(a, b) if name.split("/")[0] == "given"]
        # Within a tolerance, `fused` or `foreach` is just how the rounding came about.
        is_set_apart = any(self._tolerance.is_exact or self._is_number(a, b, name) for name in settings)
        if not (tensors or is_set_apart or weights or buffers):
            return None
        is_next = agreed == self._step - 1
        cause: Cause | None
        if is_next and (edited := self._differing_edits(is_whole)):
            cause, tensors = "edit", edited
        elif tensors or any(name.startswith("closure/") and "/gradients/" in name for name in self._differing(a, b)):
            cause, tensors = "gradients" if is_next and is_whole else None, tensors or weights
        elif is_set_apart or (settings and weights):
            cause, tensors = "settings", weights
        else:
            cause, tensors = ("update" if is_next and is_whole else None, weights) if weights else ("buffers", buffers)
        values = {name.removeprefix("given/"): (_setting(a, name), _setting(b, name)) for name in settings}
        return Divergence(self._step, tensors, cause, values, agreed)

    def _both_have(self, attachment: str) -> bool:
        return all(attachment in node.attachments for node in self._nodes)

    def _sides(self, attachment: str | None) -> tuple[Side, Side]:
        a, b = (
            Side(run.context, node, f"{run.where}@{self._step}", attachment)
            for run, node in zip(self._runs, self._nodes, strict=True)
        )
        return a, b

    def _differing(self, a: Side, b: Side) -> list[str]:
        if a.content.digest == b.content.digest:
            return []
        return self._tolerance.differing(a, b, [name for name in a.names if name in b.names])

    @staticmethod
    def _unshared(a: Side, b: Side) -> list[str]:
        return [name for one, other in ((a, b), (b, a)) for name in one.names if name not in other.names]

    @staticmethod
    def _is_number(a: Side, b: Side, name: str) -> bool:
        return all(
            name in side.tensors or (name in side.names and type(side.scalar(name)) in (int, float)) for side in (a, b)
        )

    def _differing_attachments(self) -> list[str]:
        """In those that the user chained to the history."""
        a, b = (node.fields.get("attachments", {}) for node in self._nodes)
        own = (SETTINGS, WEIGHT_DIGESTS, EDITS) if any(map(is_recorded, self._nodes)) else ()
        shared = (
            name for name in a if name in b and name not in own and a[name].get("chained") and b[name].get("chained")
        )
        return [f"{attachment}:{name}" for attachment in shared for name in self._differing(*self._sides(attachment))]

    def _marks(self, part: str) -> list[dict[str, tuple[bytes, bytes]]]:
        return [stored_weight_digests(node)[part] for node in self._nodes]

    def _differing_marks(self, part: str) -> list[str]:
        """With a tolerance, a snapshot that both have decides; or else the few values that marks sample."""
        if len({node.attachments[WEIGHT_DIGESTS].digest for node in self._nodes}) == 1:
            return []
        a, b = self._marks(part)
        order = dict.fromkeys([*self._values[0].names, *a])  # marks are sorted, and gradients in the model's order
        names = [name for name in order if name in a and name in b and a[name][0] != b[name][0]]
        if names and not self._tolerance.is_exact and self._both_have(SNAPSHOT):
            x, y = self._sides(SNAPSHOT)
            paths = {f"{part}/{name}": name for name in names}
            if all(path in x.names and path in y.names for path in paths):
                return [paths[path] for path in self._tolerance.differing(x, y, list(paths))]
        return [name for name in names if self._tolerance.samples_differ(a[name][1], b[name][1])]

    def _differing_edits(self, is_whole: bool) -> list[str]:
        if self._both_have(EDITS):
            sides = self._sides(EDITS)
            edited = self._differing(*sides) + self._unshared(*sides)
        else:
            holders = (node.attachments[EDITS] for node in self._nodes if EDITS in node.attachments)
            edited = [name for edits in holders for name in edits.schema.names]
        marks = self._marks("weights")
        return [name for name in edited if is_whole or all(name in each for each in marks)]


def _setting(side: Side, name: str) -> Any:
    if name not in side.tensors:
        return side.scalar(name) if name in side.names else None
    with suppress(NoPayloadError):
        if side.spec(name).nbytes <= MAX_SETTING_LENGTH:  # such as a learning rate that is a tensor
            return side.load([name])[name].tolist()
    return str(side.spec(name))
