"""`diverge`: find the first step at which two runs differ and, for recorded runs, the cause."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import attrgetter

from gradstore.analysis.arguments import Span, span_of
from gradstore.analysis.causes import find_origin, with_operator
from gradstore.analysis.distances import Tolerance
from gradstore.analysis.divergence import Divergence, Mode, described, operator_sentence
from gradstore.analysis.environments import environment_changes
from gradstore.analysis.noise import MAX_NOISE, Noise
from gradstore.analysis.origins import Origin, RunStep
from gradstore.analysis.ranks import shard_revisions
from gradstore.analysis.step_comparison import StepComparison
from gradstore.errors import InvalidInputError
from gradstore.history.ancestry import at_height, newest_before, oldest_where, onward, shared_length
from gradstore.history.node import Node
from gradstore.history.revisions import Revision
from gradstore.history.version import Version
from gradstore.history.walk import Progress, check_progress
from gradstore.runs.attachments import SKIPPED
from gradstore.runtime.forks import no_fork
from gradstore.runtime.text import counted, listed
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
        for message in dict.fromkeys(message for each in searches for message in each.limits(found)):
            warnings.warn(message, stacklevel=2)
        if not found:
            return None
        ties = (each for each, _ in results if (each.step, each.cause) == (found.step, found.cause))
        tensors = list(dict.fromkeys(name for each in ties for name in each.tensors))  # of all shards
        return search.explained(replace(found, tensors=tensors))


class _Search:
    """Walks two histories from where their history digests part. A third revision is the noise run."""

    def __init__(self, stores: Sequence[Store], revisions: Sequence[Revision], tolerance: Tolerance) -> None:
        self._stores, self._tolerance = stores, tolerance
        self._spans = [span_of(*each) for each in zip(stores, revisions, strict=False)]
        self._noise = Noise() if len(revisions) == 3 else None
        self._agreed: int | None = None
        self._last: StepComparison | None = None
        self._rounded_since: dict[str, int] = {}  # the gradients that have differed within the tolerance
        self._steps_without_noise: list[int] = []

    def run(self, progress: Progress | None) -> Divergence | None:
        a, b = self._spans[:2]
        height = shared_length(a.head, b.head, attrgetter("history"))
        self._agreed = at_height(a.head, height - 1).step if height else None
        for nodes in self._with_noise_run(_shared_steps(a, b, height)):
            self._last = StepComparison(self._spans, nodes, self._tolerance, self._noise, self._rounded_since)
            if found := self._last.divergence(self._agreed):
                return found
            self._agreed = nodes[0].step if self._last.shares_tensors else self._agreed
            if progress:
                progress(nodes[0].step, min(span.head.step for span in self._spans))
            if self._noise and self._noise.typical > MAX_NOISE:
                break
        if self._agreed is None or (self._noise and self._noise.unjudged and not self._noise.has_judged):
            runs = listed([span.where for span in self._spans[:-1]])
            raise InvalidInputError(f"{runs} and {self._spans[-1].where} have no tensor in common at any shared step")
        return None

    def _with_noise_run(self, steps: Iterator[list[Node]]) -> Iterator[list[Node]]:
        for nodes in steps:
            step, head = nodes[0].step, self._spans[-1].head
            if not self._noise:
                yield nodes
            elif step > head.step:
                return
            elif (third := newest_before(head, step + 1)) and third.step == step:
                yield [*nodes, third]
            else:
                self._steps_without_noise.append(step)

    def limits(self, found: Divergence | None) -> Iterator[str]:
        """Why a difference may have been missed."""
        if unproven := (self._noise or self._tolerance).unproven:
            yield (
                f"some tensors, such as {min(unproven)!r}, have no exact payload, so a small difference beyond "
                f"the tolerance may have been missed {'before that step' if found else 'in these runs'}"
            )
        if self._agreed is None and (partial := [span.where for span in self._spans if span.height]):
            yield f"{partial[0]} is partial, so the runs may have diverged earlier"
        if self._noise:
            yield from self._limits_of_noise(self._noise, found)

    def _limits_of_noise(self, noise: Noise, found: Divergence | None) -> Iterator[str]:
        a, b, c = self._spans
        if steps := self._steps_without_noise:
            yield f"{c.where} lacks {counted(len(steps), 'step')}, from step {steps[0]} on, which were not compared"
        if noise.unjudged:
            yield f"{c.where} has no finite value for {listed(list(map(repr, noise.unjudged)))}, which was not compared"
        if not found and noise.typical > MAX_NOISE:
            yield (
                f"at step {self._agreed} {c.where} itself differs from {a.where} by {noise.typical:.0%}, so "
                "nothing can stand out from it, and no later step was compared"
            )
        elif not found and c.head.step < min(a.head.step, b.head.step):
            yield f"{c.where} ends at step {c.head.step}, so no later step was compared"
        if found and not noise.typical and found.cause in ("gradients", None):
            yield f"{c.where} does not differ from {a.where} at that step, so it shows no rounding error"

    def explained(self, found: Divergence) -> Divergence:
        last, is_exact = self._last, self._tolerance.is_exact
        assert last
        a, b = (RunStep(self._stores[at], last.nodes[at], self._spans[at].where) for at in (0, 1))
        origin, rank, operator, runs = Origin(), None, None, (a.run, b.run)
        mode: Mode = "noise" if self._noise else "exact" if is_exact else "tolerance"
        if last.drifted_since is not None:
            advice = (
                f"Their gradients have differed within it since step {last.drifted_since}, so the weights may have "
                "drifted apart, or the updates may differ too. Compare the runs without a tolerance to learn why"
            )
            origin, mode = Origin(advice=advice), "drift"
        elif found.cause == "gradients":
            origin, rank = find_origin(a, b, found.tensors, last.missing, is_exact)
            if is_exact and not last.missing:
                origin, operator = with_operator(a, b, origin)
        details = []
        if len(skipping := [each.run for each in (a, b) if Version(each.node).meta.get(SKIPPED) is True]) == 1:
            details.append(f"Only {skipping[0]} skipped this update, as a GradScaler does after an overflow")
        if operator:
            found = replace(found, operator=operator.operator, operator_error=operator.relative_l2)
            details.append(operator_sentence(operator, runs))
        found = replace(found, rank=rank, environment=environment_changes(a, b), details=details)
        return described(found, origin, mode, runs)


def _shared_steps(a: Span, b: Span, height: int) -> Iterator[list[Node]]:
    """The versions of each step that both runs have, from this height up."""
    walks = [onward(span.head, max(height, span.height)) for span in (a, b)]
    x, y = (next(each, None) for each in walks)
    if x and y and x.step != y.step:  # skip ahead, since a run that was resumed under a new name begins much later
        later = max(x.step, y.step)
        walks = [onward(span.head, oldest_where(span.head, lambda each: each.step >= later).height) for span in (a, b)]
        x, y = (next(each, None) for each in walks)
    while x and y:
        if x.step == y.step:
            yield [x, y]
        step = min(x.step, y.step)
        x, y = (next(walk, None) if each.step == step else each for walk, each in zip(walks, (x, y), strict=True))
