"""Tensors to versions and back, and questions about whole histories: where runs part, and what went wrong."""

from gradstore.tensorlogic.analysis.aggregation import aggregate
from gradstore.tensorlogic.analysis.causes import Divergence
from gradstore.tensorlogic.analysis.columns import table
from gradstore.tensorlogic.analysis.contraction import einsum
from gradstore.tensorlogic.analysis.differences import Difference, diff
from gradstore.tensorlogic.analysis.divergence import diverge
from gradstore.tensorlogic.analysis.explanation import Decoding, Explanation, TensorPlan, explain
from gradstore.tensorlogic.analysis.findings import Finding, scan
from gradstore.tensorlogic.analysis.histories import History, history

__all__ = [
    "Decoding",
    "Difference",
    "Divergence",
    "Explanation",
    "Finding",
    "History",
    "TensorPlan",
    "aggregate",
    "diff",
    "diverge",
    "einsum",
    "explain",
    "history",
    "scan",
    "table",
]
