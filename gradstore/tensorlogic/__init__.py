"""Turn tensors into versions and back. Also exports the analyses of whole runs, such as `diverge` and `scan`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradstore.analysis.aggregate import aggregate
    from gradstore.analysis.blame import Blame, blame
    from gradstore.analysis.diff import Difference, diff
    from gradstore.analysis.diverge import diverge
    from gradstore.analysis.divergence import Divergence
    from gradstore.analysis.einsum import einsum
    from gradstore.analysis.explain import Explanation, Operation, TensorPlan, explain
    from gradstore.analysis.gather import gather
    from gradstore.analysis.history import History, history
    from gradstore.analysis.observations import Observation, observations
    from gradstore.analysis.scan import Finding, scan
    from gradstore.analysis.table import table

__all__ = [
    "Blame",
    "Difference",
    "Divergence",
    "Explanation",
    "Finding",
    "History",
    "Observation",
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
    "observations",
    "scan",
    "table",
]

_CLASS_MODULES = {
    "Blame": "blame",
    "Difference": "diff",
    "Divergence": "divergence",
    "Explanation": "explain",
    "Finding": "scan",
    "History": "history",
    "Observation": "observations",
    "Operation": "explain",
    "TensorPlan": "explain",
}


def __getattr__(name: str) -> Any:
    """The analyses belong to `gradstore.analysis`, a layer above this one, so each is imported on first use."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"gradstore.analysis.{_CLASS_MODULES.get(name, name)}"), name)


def __dir__() -> list[str]:
    return __all__
