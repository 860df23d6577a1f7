"""Tensors to versions and back, and questions about whole histories: where runs part, and what went wrong."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradstore.tensorlogic.analysis.aggregation import aggregate
    from gradstore.tensorlogic.analysis.blaming import Blame, blame
    from gradstore.tensorlogic.analysis.causes import Divergence
    from gradstore.tensorlogic.analysis.columns import table
    from gradstore.tensorlogic.analysis.contraction import einsum
    from gradstore.tensorlogic.analysis.differences import Difference, diff
    from gradstore.tensorlogic.analysis.divergence import diverge
    from gradstore.tensorlogic.analysis.explanation import Explanation, Operation, TensorPlan, explain
    from gradstore.tensorlogic.analysis.findings import Finding, scan
    from gradstore.tensorlogic.analysis.gathering import gather
    from gradstore.tensorlogic.analysis.histories import History, history

__all__ = [
    "Blame",
    "Difference",
    "Divergence",
    "Explanation",
    "Finding",
    "History",
    "Operation",
    "TensorPlan",
    "aggregate",
    "blame",
    "diff",
    "diverge",
    "einsum",
    "explain",
    "gather",
    "history",
    "scan",
    "table",
]

_HOMES = {
    "aggregation": ("aggregate",),
    "blaming": ("Blame", "blame"),
    "causes": ("Divergence",),
    "columns": ("table",),
    "contraction": ("einsum",),
    "differences": ("Difference", "diff"),
    "divergence": ("diverge",),
    "explanation": ("Operation", "Explanation", "TensorPlan", "explain"),
    "findings": ("Finding", "scan"),
    "gathering": ("gather",),
    "histories": ("History", "history"),
}


def __getattr__(name: str) -> Any:
    """Each analysis is imported when it is first used, so that `import gradstore` stays light."""
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.analysis.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
