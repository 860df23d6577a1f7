"""Tell from a step's observations where its non-finite values began."""

from collections.abc import Hashable

from gradstore.analysis.origins import Origin, module_text
from gradstore.runs.observations import INPUT_KINDS, Observation, StepObservations

_RECORD_MODULES = "record with modules=True to name the module"


def first_nonfinite(observed: StepObservations, healthy: StepObservations | None) -> Origin:
    """`healthy` is an earlier step, which shows where non-finite values are normal, as in an attention mask."""
    if healthy and any(row.nonfinite and row.phase == "backward" for row in healthy.rows):
        healthy = None
    normal = {_pattern(row) for row in healthy.rows if row.nonfinite} if healthy else set()
    affected = {row.module for row in observed.rows if row.nonfinite and row.kind == "output"}
    has_finite_loss = not any(row.nonfinite for row in observed.rows if row.kind == "loss")
    for position, row in enumerate(observed.rows):
        if not row.nonfinite or row.kind == "old gradient":
            continue
        is_absorbed = row.kind == "argument" and row.module not in affected
        is_normal = _pattern(row) in normal if healthy else _looks_like_mask(row, has_finite_loss)
        if not (is_absorbed or is_normal) and (origin := _origin_of(row, observed)):
            return origin._replace(position=position)
    if observed.has_modules and any(row.phase == "backward" for row in observed.rows):
        return Origin(reason="every module's output and gradient was finite")
    return Origin(advice="" if observed.has_modules else _RECORD_MODULES)


def _pattern(row: Observation) -> Hashable:
    """Masked logits always have infinities. They have gone wrong once they have a NaN, or no finite value is left."""
    return row.label, row.has_nan, bool(row.max_abs)


def _looks_like_mask(row: Observation, has_finite_loss: bool) -> bool:
    if row.has_nan or row.phase != "forward":
        return False
    is_passed_on = row.kind in ("argument", "input")
    return has_finite_loss or (is_passed_on and ("mask" in row.name or (row.name != "0" and not row.max_abs)))


def _origin_of(row: Observation, observed: StepObservations) -> Origin | None:
    if row.kind in INPUT_KINDS:
        what = "the targets of the loss" if row.kind == "target" else f"the model's input {row.name!r}"
        return Origin("data", f"they came with the data, in {what}")
    if not observed.has_modules:
        return Origin(None, "the loss was non-finite too", advice=_RECORD_MODULES) if row.kind == "loss" else None
    if row.producer is None:
        where = "the loss" if row.phase == "loss" else f"code outside the model, before {module_text(row.module or '')}"
        return Origin("computation", f"they began in {where}", None, row.phase)
    if row.producer == "" and "" in observed.compiled:
        return Origin("computation", f"they began in the {row.phase} pass of the compiled model", None, row.phase)
    reason = f"they began in the {row.phase} pass of {module_text(row.producer)}"
    return Origin("computation", reason, row.producer, row.phase)
