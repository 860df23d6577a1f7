"""`diverge`: find the first step at which two runs differ and, for recorded runs, the cause."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import attrgetter

from gradstore.analysis.arguments import Span, span_of
from gradstore.analysis.causes import RunStep, environment_changes, find_operator, find_origin
from gradstore.analysis.distances import Tolerance
from gradstore.analysis.divergence import Divergence, environment_sentence, operator_sentence, summary_of
from gradstore.analysis.noise import MOST_NOISE, Noise
from gradstore.analysis.origins import OperatorDifference, Origin, module_text
from gradstore.analysis.ranks import shard_revisions
from gradstore.analysis.step_comparison import StepComparison
from gradstore.errors import InvalidInputError
from gradstore.history.ancestry import at_height, oldest_where, onward, shared_length
from gradstore.history.node import Node
from gradstore.history.revisions import Revision
from gradstore.history.walk import Progress, check_progress
from gradstore.runtime.forks import no_fork
from gradstore.runtime.text import listed
from gradstore.store import Store

SETTINGS_ROUNDING = 1e-6
"""The relative tolerance for the optimizer's settings, with `noise`."""


def diverge(
    store: Store,
    a: Revision,
    b: Revision,
    *,
    other: Store | None = None,
    rtol: float = 0.0,
    atol: float = 0.0,
    noise: Revision | None = None,
    progress: Progress | None = None,
) -> Divergence | None:
    """Return the first step at which runs `a` and `b` differ and why, or None if they never do.

    `other` is the store of `b`, if it is not `store`. Only the steps and tensors that both runs have are compared,
    and InvalidInputError is raised if there are none. Without a tolerance, only digests are read, except that two
    trusted tapes are replayed to name the operator. With one, tensors are decoded, and values x and y agree if
    `|x - y| <= atol + rtol * max(|x|, |y|)`. Instead, `noise` may name a run in `store` that differs from `a` by
    rounding alone; the result is then the first step at which a tensor of `b` stands out from that run's error.

        found = tl.diverge(store, "good", "bad")
        print(found.step, found.source, found.module, found.phase)  # 25 computation h.1.mlp.act backward
    """
    check_progress(progress)
    if not Tolerance(rtol, atol).is_exact and noise is not None:
        raise InvalidInputError("noise= sets each tensor's tolerance, so it rules out rtol= and atol=")
    stores = [store, store if other is None else other, store]
    revisions = [a, b] if noise is None else [a, b, noise]
    shards = [shard_revisions(*each) for each in zip(stores, revisions, strict=False)]
    if len(set(map(len, shards))) > 1:
        raise InvalidInputError(
            f"the runs have {' and '.join(str(len(each)) for each in shards)} shards; `gather` them"
        )
    searches = [
        _Search(stores, own, Tolerance(rtol, atol) if noise is None else Tolerance(SETTINGS_ROUNDING, 0))
        for own in zip(*shards, strict=True)
    ]
    with no_fork():
        results = [(found, search) for search in searches if (found := search.run(progress))]
        found, search = min(results, key=lambda each: each[0].step, default=(None, searches[0]))
        search.warn_of_limits(found)
        return found and search.explained(found)


class _Search:
    """Walks two histories, or three with a noise run, from where their history digests part."""

    def __init__(self, stores: Sequence[Store], revisions: Sequence[Revision], tolerance: Tolerance) -> None:
        self._stores, self._tolerance = stores, tolerance
        self._spans = [span_of(*each) for each in zip(stores, revisions, strict=False)]
        self._noise = Noise() if len(revisions) == 3 else None
        self._agreed: int | None = None
        self._rounded_since: dict[str, int] = {}  # the gradients that have differed within the tolerance

    def run(self, progress: Progress | None) -> Divergence | None:
        a, b = self._spans[:2]
        height = shared_length(a.head, b.head, attrgetter("history"))
        self._agreed = at_height(a.head, height - 1).step if height else None
        for nodes in _shared_steps(self._spans, [height, height, 0]):
            self._last = StepComparison(self._spans, nodes, self._tolerance, self._noise, self._rounded_since)
            if found := self._last.divergence(self._agreed):
                return found
            self._agreed = nodes[0].step if self._last.shares_tensors else self._agreed
            if progress:
                progress(nodes[0].step, min(span.head.step for span in self._spans))
            if self._noise and self._noise.typical > MOST_NOISE:
                break
        if self._agreed is None:
            runs = listed([span.where for span in self._spans[:-1]])
            raise InvalidInputError(f"{runs} and {self._spans[-1].where} have no tensor in common at any shared step")
        return None

    def warn_of_limits(self, found: Divergence | None) -> None:
        a, b, c = self._spans[0], self._spans[1], self._spans[-1]
        messages = []
        if unproven := (self._noise or self._tolerance).unproven:
            messages.append(
                f"some tensors, such as {min(unproven)!r}, have no exact payload, so a small difference beyond "
                f"the tolerance may have been missed {'before that step' if found else 'in these runs'}"
            )
        if self._agreed is None and (partial := [span.where for span in self._spans if span.height]):
            messages.append(f"{partial[0]} is partial, so the runs may have diverged earlier")
        if self._noise and not found and self._noise.typical > MOST_NOISE:
            messages.append(
                f"at step {self._agreed} {c.where} itself differs from {a.where} by {self._noise.typical:.0%}, so "
                "nothing can stand out from it, and no later step was compared"
            )
        elif self._noise and not found and c.head.step < min(a.head.step, b.head.step):
            messages.append(f"{c.where} ends at step {c.head.step}, so no later step was compared")
        if self._noise and found and not self._noise.typical and found.cause in ("gradients", None):
            messages.append(f"{c.where} does not differ from {a.where} at that step, so it shows no rounding error")
        for message in messages:
            warnings.warn(message, stacklevel=3)

    def explained(self, found: Divergence) -> Divergence:
        last, is_exact = self._last, self._tolerance.is_exact
        a, b = (RunStep(self._stores[at], last.nodes[at], self._spans[at].where) for at in (0, 1))
        origin, rank, operator, more = Origin(), None, None, ""
        if last.drifted_since is not None:
            origin = Origin(advice="Compare them without a tolerance to learn why")
        elif found.cause == "gradients":
            origin, rank = find_origin(a, b, found.tensors, last.missing, is_exact)
            operator, more = find_operator(a, b, origin) if is_exact and not last.missing else (None, "")
        changes, advice = environment_changes(a, b), origin.advice or more
        if operator:
            found, advice = replace(found, operator=operator.operator, operator_error=operator.relative_l2), ""
            origin = _placed_by(operator, origin) if origin.phase is None else origin
        elif a.node.tape_attachments and b.node.tape_attachments:
            advice = more or advice
        found = replace(found, source=origin.source, module=origin.module, phase=origin.phase, rank=rank)
        details = [operator and operator_sentence(operator, (a.run, b.run)), environment_sentence(changes), advice]
        summary = summary_of(found, origin.reason, "noise" if self._noise else "exact" if is_exact else "tolerance")
        if last.drifted_since is not None:
            summary = (
                f"the weights have drifted beyond the tolerance, in {listed(list(map(repr, found.tensors)))}, because "
                f"their gradients have differed within it since step {last.drifted_since}"
            )
        return replace(found, environment=changes, summary=summary, details=list(filter(None, details)))


def _placed_by(operator: OperatorDifference, origin: Origin) -> Origin:
    """The tapes know the module even if the runs were recorded without `modules`."""
    origin = origin._replace(module=operator.module, phase=operator.phase)
    if origin.source == "random" or operator.module is None:
        return origin
    return origin._replace(reason=f"the {operator.phase} pass of {module_text(operator.module)} computes differently")


def _shared_steps(spans: Sequence[Span], heights: Sequence[int]) -> Iterator[list[Node]]:
    """The versions of each step that all runs have, from these heights up."""
    walks = [onward(span.head, max(height, span.height)) for span, height in zip(spans, heights, strict=False)]
    nodes = [next(each, None) for each in walks]
    if all(nodes) and len(steps := {each.step for each in nodes if each}) > 1:
        # Skip ahead, since a run that was resumed under a new name begins much later.
        starts = (oldest_where(span.head, lambda each: each.step >= max(steps)) for span in spans)
        walks = [onward(span.head, start.height) for span, start in zip(spans, starts, strict=True)]
        nodes = [next(each, None) for each in walks]
    while len(present := [each for each in nodes if each]) == len(nodes):
        step = min(each.step for each in present)
        if all(each.step == step for each in present):
            yield present
        nodes = [next(walk, None) if each.step == step else each for each, walk in zip(present, walks, strict=True)]
