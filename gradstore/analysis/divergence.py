"""The result of `diverge`, and the sentences that describe it."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from gradstore.analysis.origins import OperatorDifference, Origin, Source, module_text
from gradstore.runs.observations import Phase
from gradstore.runtime.text import as_text, listed, shortened

MAX_SETTING_LENGTH = 60
FEW_TENSORS = 3

Cause = Literal["initial weights", "edit", "gradients", "settings", "update", "buffers"]

Mode = Literal["exact", "tolerance", "drift", "noise"]

_FACTS: dict[Cause | None, str] = {
    "initial weights": "the initial state differs",
    "gradients": "equal weights gave different gradients",
    "update": "equal gradients and settings gave a different update",
    "buffers": "the weights and gradients agree, but the buffers differ",
}
_FACTS_BY_MODE: dict[tuple[Mode, Cause | None], str] = {
    ("tolerance", "gradients"): "the gradients differ beyond the tolerance",
    ("drift", "gradients"): "the weights differ beyond the tolerance",
    ("noise", "gradients"): "gradients stand out from the noise",
    ("noise", "update"): "the gradients are within the noise, but the weights after the update are not",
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
        return ". ".join([f"step {self.step}: {self.summary or _summary(self)}", *self.details])

    def __str__(self) -> str:
        return self.message


def described(found: Divergence, origin: Origin, mode: Mode, runs: tuple[str, str]) -> Divergence:
    """Add the origin and the sentences. Any `details` that are there already come first."""
    details = [*found.details]
    # One fault usually changes most gradients. Their names would then hide the cause.
    hides_tensors = bool(origin.reason) and len(found.tensors) > FEW_TENSORS and mode != "noise"
    if hides_tensors:
        details.append(f"The gradients that differ are {_tensor_names(found)}")
    if found.environment:
        details.append(f"The environment differs: {listed(_changes(found.environment, runs), 6)}")
    if origin.advice:
        details.append(origin.advice)
    summary = _summary(found, origin.reason, mode, hides_tensors)
    return replace(
        found, source=origin.source, module=origin.module, phase=origin.phase, summary=summary, details=details
    )


def _summary(found: Divergence, reason: str = "", mode: Mode = "exact", hides_tensors: bool = False) -> str:
    names, changes = _tensor_names(found), listed(_changes(found.settings))
    if found.cause == "settings":
        text = f"the optimizer's settings differ: {changes}"
    elif found.cause == "edit":
        text = f"{names} had been changed outside the optimizer"
    elif found.cause is None:
        one, several = (
            ("stands out from the noise", "stand out from the noise") if mode == "noise" else ("differs", "differ")
        )
        text = f"{names} {one if len(found.tensors) == 1 else several}"
    else:
        text = _FACTS_BY_MODE.get((mode, found.cause), _FACTS[found.cause])
        text += "" if hides_tensors else f", in {names}"
    if reason:
        text += f", because {reason}" if found.rank is None else f", because on rank {found.rank} {reason}"
    if found.settings.keys() - {"called"} and found.cause != "settings":  # a skipped update has its own sentence
        text += f"; the settings differ too: {changes}"
    if found.agreed is not None and found.agreed < found.step - 1:
        text += f"; the last earlier step that both runs have is {found.agreed}"
    return text


def _tensor_names(found: Divergence) -> str:
    return listed([repr(name) + _ratio_text(found.ratios.get(name)) for name in found.tensors])


def _ratio_text(ratio: float | None) -> str:
    if ratio is None:
        return ""
    return f" ({ratio:,.0f} times its tolerance)" if math.isfinite(ratio) else " (beyond any tolerance, as a NaN is)"


def operator_sentence(found: OperatorDifference, runs: tuple[str, str]) -> str:
    calls = [f"{name} in {run}" for name, run in zip(found.operators, runs, strict=True) if name]
    if found.operators[0] == found.operators[1]:
        what = found.operator
    else:
        what = " and ".join(calls) if len(calls) == 2 else f"{calls[0]} alone"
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


def _changes(pairs: dict[str, tuple[Any, Any]], runs: tuple[str, str] | None = None) -> list[str]:
    in_a, in_b = (f" in {each}" for each in runs) if runs else ("", "")
    return [f"{name} is {_value_text(a)}{in_a} and {_value_text(b)}{in_b}" for name, (a, b) in pairs.items()]


def _value_text(value: Any) -> str:
    return shortened(as_text(value).replace("\0", ", "), MAX_SETTING_LENGTH)  # NUL separates a group's parameter names
