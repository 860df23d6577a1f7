"""Differences and findings as rows of text, for the page and for the terminal."""

from collections.abc import Sequence

from gradstore.runtime.text import shortened
from gradstore.tensorlogic import Difference, Finding

DIFFERENCE_HEADER = ("tensor", "change", "what", "values", "first at", "largest", "relative L2", "cosine")
FINDING_HEADER = ("steps", "kind", "tensor", "what")

MAX_VALUE_LENGTH = 36


def difference_row(found: Difference) -> tuple[str, ...]:
    sides = dict.fromkeys(shortened(side, MAX_VALUE_LENGTH) for side in (found.before, found.after) if side is not None)
    count = "-" if found.differing is None else f"{found.differing:,}"
    return (
        found.name or '""',
        found.kind + ", lossy" * (found.lossy and found.kind == "changed"),
        " -> ".join(sides),
        f"{count} ({found.nonfinite:,} non-finite)" if found.nonfinite else count,
        "-" if found.first_index is None else str(list(found.first_index)),
        "-" if found.max_abs is None else f"{found.max_abs:.3g}",
        "-" if found.relative_l2 is None else f"{found.relative_l2:.3g}",
        "-" if found.cosine is None else f"{found.cosine:.6f}",
    )


def finding_row(group: Sequence[Finding]) -> tuple[str, ...]:
    """One row for findings of the same step and kind. The row describes the first of them."""
    first = group[0]
    steps = str(first.step) if first.step == first.last_step else f"{first.step}-{first.last_step}"
    return steps, first.kind, (first.tensor or '""') + f" and {len(group) - 1:,} more" * (len(group) > 1), first.message
