"""The result of `diverge`, and the sentences that describe it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from gradstore.analysis.origins import OperatorDifference, Source, module_text
from gradstore.runs.observations import Phase
from gradstore.runtime.text import as_text, listed, shortened

MAX_SETTING_LENGTH = 60
FEW_TENSORS = 3

Cause = Literal["initial weights", "edit", "gradients", "settings", "update", "buffers"]

_FACTS: dict[Cause | None, str] = {
    None: "{} differ{}",
    "initial weights": "the initial state differs, in {}",
    "edit": "{} had been changed outside the optimizer",
    "gradients": "equal weights gave different gradients, in {}",
    "update": "equal gradients and settings gave a different update, in {}",
    "buffers": "the weights and gradients agree, but the buffers differ, in {}",
}
_FACTS_WITH_TOLERANCE: dict[Cause | None, str] = _FACTS | {
    "gradients": "the gradients differ beyond the tolerance, in {}",
}
_FACTS_WITH_NOISE: dict[Cause | None, str] = _FACTS | {
    None: "{} stand{} out from the noise",
    "gradients": "gradients stand out from the noise, in {}",
    "update": "the gradients are within the noise, but the weights after the update are not, in {}",
}


@dataclass(frozen=True, slots=True)
class Divergence:
    """The first step at which two runs differ. A field is None if the runs have not recorded enough to tell."""

    step: int
    tensors: list[str]
    """The tensors that differ. For the causes "settings" and "update", these are the weights after the step."""
    cause: Cause | None
    """What differed first. None unless `record` wrote both runs, with every step and every gradient."""
    settings: dict[str, tuple[Any, Any]]
    """The optimizer's settings that differ at this step, with each run's value."""
    agreed: int | None
    """The last earlier step that both runs have."""
    source: Source | None = None
    """Why the gradients differ: the model's inputs, its random draws, or what it computes from those."""
    module: str | None = None
    """The first module with equal inputs and different results, by its name in `named_modules()`."""
    phase: Phase | None = None
    operator: str | None = None
    """With two trusted tapes, the first operator whose result differs, such as "aten.gelu.default"."""
    operator_error: float | None = None
    """The relative L2 difference of its results, or of those of the next operator that both runs call."""
    rank: int | None = None
    """In a run of several ranks, the only one in which the difference began."""
    environment: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    """What differs in the machine, the versions and PyTorch's switches, with each run's value."""
    ratios: dict[str, float] = field(default_factory=dict)
    """With `noise`, each gradient's error as a multiple of its tolerance, from the largest down."""
    summary: str = ""
    """The answer in one sentence, without the step."""
    details: list[str] = field(default_factory=list)
    """Further sentences: the operator, the environment, and what to record to learn more."""

    @property
    def message(self) -> str:
        return ". ".join([f"step {self.step}: {self.summary}", *self.details])

    def __str__(self) -> str:
        return self.message


def summary_of(found: Divergence, reason: str = "", mode: Literal["exact", "tolerance", "noise"] = "exact") -> str:
    """`reason` is a clause that can follow "because"."""
    changes = listed(_changes(found.settings))
    names = [repr(name) + _times(found.ratios.get(name)) for name in found.tensors]
    facts = {"exact": _FACTS, "tolerance": _FACTS_WITH_TOLERANCE, "noise": _FACTS_WITH_NOISE}[mode]
    if found.cause == "settings":
        text = f"the optimizer's settings differ: {changes}"
    else:
        text = facts[found.cause].format(listed(names), "s" * (len(names) == 1))
        if reason and len(names) > FEW_TENSORS and mode != "noise":  # one fault usually changes most gradients
            text = text.partition(", in ")[0]
        text += f", because {f'on rank {found.rank} ' * (found.rank is not None)}{reason}" if reason else ""
        text += f"; the settings differ too: {changes}" if changes else ""
    if found.agreed is not None and found.agreed < found.step - 1:
        text += f"; the last earlier step that both runs have is {found.agreed}"
    return text


def _times(ratio: float | None) -> str:
    return "" if ratio is None or ratio == float("inf") else f" ({ratio:,.0f} times)"


def environment_sentence(changes: dict[str, tuple[Any, Any]]) -> str:
    return f"The environment differs: {listed(_changes(changes), 6)}" if changes else ""


def operator_sentence(found: OperatorDifference, runs: tuple[str, str]) -> str:
    calls = [f"{name} in {run}" for name, run in zip(found.operators, runs, strict=True) if name]
    what = (
        found.operator
        if found.operators[0] == found.operators[1]
        else " and ".join(calls) + " alone" * (len(calls) == 1)
    )
    text = f"The first operator that differs is {what}"
    if found.module is not None:
        text += f", in the {found.phase} pass of {module_text(found.module)}"
    elif found.phase == "loss":
        text += ", in the loss"
    if found.measured_at:
        whose = (
            "its results"
            if found.operators == (found.measured_at,) * 2
            else f"the results of the next {found.measured_at}"
        )
        text += f"; {whose} differ by {found.relative_l2:.2g} of their norm, and by at most {found.max_abs:.2g}"
    return text


def _changes(pairs: dict[str, tuple[Any, Any]]) -> list[str]:
    return [f"{name} is {_value_text(a)} and {_value_text(b)}" for name, (a, b) in pairs.items()]


def _value_text(value: Any) -> str:
    return shortened(as_text(value).replace("\0", ", "), MAX_SETTING_LENGTH)  # NUL separates a group's parameter names
