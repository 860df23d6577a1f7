"""`diverge`: the first step at which two runs differ."""

import warnings
from collections.abc import Iterator
from operator import attrgetter

from gradstore.analysis.causes import Divergence, StepComparison
from gradstore.analysis.span import Span, span_of
from gradstore.analysis.tolerance import Tolerance
from gradstore.errors import InvalidInputError
from gradstore.history.ancestry import at_height, oldest_where, onward, shared_length
from gradstore.history.node import Node
from gradstore.history.revisions import Revision
from gradstore.history.walk import Progress, check_progress
from gradstore.runtime.forks import no_fork
from gradstore.store import Store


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
    """Where run `a` and run `b`, which is in `other` if that is given, first differ; None if they never do.

    Only the steps and tensors that both have count. Without a tolerance, no tensor is decoded. With one, values x
    and y agree if `|x - y| <= atol + rtol * max(|x|, |y|)`.
    """
    check_progress(progress)
    tolerance = Tolerance(rtol, atol)
    ours, theirs = span_of(store, a), span_of(store if other is None else other, b)
    with no_fork():
        height = shared_length(ours.head, theirs.head, attrgetter("history"))
        agreed = at_height(ours.head, height - 1).step if height else None
        last = min(ours.head.step, theirs.head.step)
        for x, y in _shared_steps(ours, theirs, height):
            comparison = StepComparison(ours, theirs, x, y, tolerance)
            if found := comparison.divergence(agreed):
                _warn_of_doubt(tolerance, "before that step")
                if agreed is None and (partial := [each.where for each in (ours, theirs) if each.height]):
                    warnings.warn(f"{partial[0]} is partial, so the runs may have parted earlier", stacklevel=2)
                return found
            agreed = x.step if comparison.has_overlap else agreed
            if progress:
                progress(x.step, last)
    if agreed is None:
        raise InvalidInputError(f"{ours.where} and {theirs.where} have no tensor in common at any step that both have")
    _warn_of_doubt(tolerance, "in these runs")
    return None


def _shared_steps(first: Span, second: Span, height: int) -> Iterator[tuple[Node, Node]]:
    """The pairs of versions of one step, from `height` up."""
    a, b = first.head, second.head
    ours, theirs = onward(a, max(height, first.height)), onward(b, max(height, second.height))
    x, y = next(ours, None), next(theirs, None)
    if x and y and x.step != y.step:  # one may begin far later, as when it was resumed under a new name
        start = max(x.step, y.step)
        ours, theirs = (onward(head, oldest_where(head, lambda each: each.step >= start).height) for head in (a, b))
        x, y = next(ours, None), next(theirs, None)
    while x and y:
        if x.step == y.step:
            yield x, y
        step = min(x.step, y.step)
        x = next(ours, None) if x.step == step else x
        y = next(theirs, None) if y.step == step else y


def _warn_of_doubt(tolerance: Tolerance, where: str) -> None:
    if tolerance.unproven:
        warnings.warn(
            f"some tensors, such as {min(tolerance.unproven)!r}, have no exact payload, so a small "
            f"difference beyond the tolerance may lie unseen {where}",
            stacklevel=3,
        )
