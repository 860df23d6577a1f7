"""`blame`: name the rank at fault in a run of several, from digests and statistics alone."""

import math
import warnings
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from heapq import merge
from itertools import groupby, repeat
from statistics import median, median_low
from typing import Literal, NamedTuple

import numpy as np

from gradstore.analysis.options import number
from gradstore.analysis.overflows import provoked
from gradstore.analysis.ranks import Member, any_rank, check_launch, member, refs_of, split
from gradstore.analysis.scan import SPIKE_FACTOR
from gradstore.analysis.span import Span, span_of
from gradstore.errors import InvalidInputError
from gradstore.history.ancestry import onward
from gradstore.history.content import Summary
from gradstore.history.node import Node
from gradstore.history.revisions import Revision
from gradstore.history.version import Version
from gradstore.history.walk import Progress, check_progress
from gradstore.runs.attachments import (
    EDITS,
    LOCAL,
    LOSS_SCALE,
    SETTINGS,
    SKIPPED,
    stored_weight_digests,
)
from gradstore.runs.ranks import rank_of
from gradstore.runtime.forks import no_fork
from gradstore.runtime.lazy import lazy
from gradstore.runtime.text import listed
from gradstore.store import Store

BASELINE_STEPS = 20

Kind = Literal["nonfinite", "spike", "duplicate", "differs", "drift"]


@dataclass(frozen=True, slots=True)
class Blame:
    """Something that began at `step`, on `ranks`."""

    step: int
    ranks: tuple[int, ...]
    """Several where it began on all of them, or where nothing tells which of them is wrong."""
    kind: Kind
    tensor: str | None
    message: str

    def __str__(self) -> str:
        return f"step {self.step}: {_named(self.ranks)}: {self.message}"


def blame(
    store: Store,
    revision: Revision,
    *,
    against: Revision | None = None,
    spike_factor: float = SPIKE_FACTOR,
    progress: Progress | None = None,
) -> list[Blame]:
    """The ranks whose own gradients went wrong, or whose weights left the others', by step.

    The former takes `record(rank_fingerprints=True)`. `against` is a run that should be the same bit for bit: the
    ranks whose gradients first differ from it are named too.
    """
    check_progress(progress)
    factor = number("spike_factor", spike_factor, "above 1", math.nextafter(1, 2))
    spans = _spans(store, revision)
    with no_fork():
        reference = None if against is None else _Reference(_steps(store, _spans(store, against)), split(against)[0])
        series = spans[0].series(("norm",), None, None)
        skipped = np.array([meta.get(SKIPPED) is True for meta in series.metas], bool)
        harmless = set(series.steps[provoked(series, skipped)].tolist())
        findings, ongoing, spikes, has_local = [], set[object](), _Spikes(factor), False
        for step, ranks in _steps(store, spans):
            has_local |= any(each.local for each in ranks)
            found = [] if step in harmless else list(_nonfinite(step, ranks))
            found += [*spikes.find(step, ranks), *_duplicates(step, ranks), *_drifts(step, ranks)]
            found += reference.find(step, ranks) if reference else ()
            findings += [each for each in found if _episode(each) not in ongoing]
            ongoing = set(map(_episode, found))
            if progress:
                progress(step, spans[0].head.step)
    if reference and not reference.has_compared:
        raise InvalidInputError("against= needs a step that both runs have recorded with rank_fingerprints=True")
    if not has_local:
        warnings.warn(
            "only the weights were compared; record with rank_fingerprints=True to see each rank's gradients",
            stacklevel=2,
        )
    return findings


class _Local(NamedTuple):
    """One gradient of one backward pass."""

    name: str
    summary: Summary


class _Rank:
    """One rank's version of a step."""

    def __init__(self, found: Member, node: Node) -> None:
        self._node = node
        self.member, self.number = found, found.rank.number

    @lazy
    def local(self) -> dict[str, _Local]:
        """By pass and name, in the order in which they were computed."""
        if not (content := self._node.attachments.get(LOCAL)):
            return {}
        return {
            path: _Local(path.partition("/")[2], content.summaries[tensor.arrays[0]])
            for path, tensor in content.schema.tensors.items()
        }

    @lazy
    def weights(self) -> dict[str, bytes]:
        return {name: digest for name, (digest, _) in stored_weight_digests(self._node)["weights"].items()}

    def was_edited(self, name: str) -> bool:
        edits = self.member.version.attachments.get(EDITS)
        return bool(edits and name in edits.tensors)


def _spans(store: Store, revision: Revision) -> list[Span]:
    name, place = split(revision)
    first = member(store, *split(any_rank(store, revision)))
    if first.ref != first.rank.ref(name):
        raise InvalidInputError(f"{name} is not the name of a run of several ranks, as `record` was given it")
    return [
        span_of(store, ref, stop=first.version.step + 1 if place else None) for ref in refs_of(store, name, first.rank)
    ]


def _steps(store: Store, spans: list[Span]) -> Iterator[tuple[int, list[_Rank]]]:
    """Each step that rank 0 has, with the ranks that have it too: after a crash, some end earlier than others."""
    lines = (zip(onward(span.head, span.height), repeat(span.where)) for span in spans)
    for step, group in groupby(merge(*lines, key=lambda each: each[0].step), lambda each: each[0].step):
        nodes = {ref: node for node, ref in group}
        found = [Member(ref, Version(node), rank) for ref, node in nodes.items() if (rank := rank_of(Version(node)))]
        if len({SETTINGS in each.version.attachments for each in found}) > 1:  # some joined a resumed run here
            continue
        if found and not found[0].rank.number:
            found = [each for each in found if each.rank.number < found[0].rank.world]
            check_launch(found)
            yield step, [_Rank(each, nodes[each.ref]) for each in found]


def _episode(found: Blame) -> object:
    """A fault is reported at the step where it begins. Non-finite values and drift spread from there."""
    return found.kind if found.kind in ("nonfinite", "drift") else (found.kind, found.ranks)


def _nonfinite(step: int, ranks: list[_Rank]) -> Iterator[Blame]:
    firsts = {
        rank.number: first
        for rank in ranks
        if (first := next((each for each in rank.local.values() if each.summary.nonfinite), None))
    }
    if firsts:
        name = next(iter(firsts.values())).name
        others = "; the other ranks' were finite" if len(firsts) < len(ranks) else ", on every rank"
        yield Blame(step, tuple(firsts), "nonfinite", name, f"local gradients turned non-finite at {name!r}{others}")


class _Spikes:
    """A rank's norm is held against the others', now and lately: one small norm must not make the rest look large."""

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._lately = defaultdict[frozenset[str], deque[float]](lambda: deque(maxlen=BASELINE_STEPS))

    def find(self, step: int, ranks: list[_Rank]) -> Iterator[Blame]:
        stages = defaultdict[frozenset[str], dict[_Rank, float]](dict)  # a pipeline's cannot be compared
        for rank in ranks:
            if norm := self._norm(rank):
                stages[frozenset(rank.weights)][rank] = norm
        for stage, norms in stages.items():
            if len(norms) > 1:
                yield from self._among(step, norms, self._lately[stage])

    def _among(self, step: int, norms: dict[_Rank, float], lately: deque[float]) -> Iterator[Blame]:
        usual = median_low(norms.values())
        baseline = max(usual, median(lately or [0.0]))
        lately.append(usual)
        for rank, norm in norms.items():
            if norm > self._factor * baseline:
                name = max(rank.local.values(), key=lambda each: each.summary.norm).name
                what = f"the norm of the local gradients, {norm:.3g}, is {norm / baseline:.3g} times the others'"
                yield Blame(step, (rank.number,), "spike", name, f"{what}; most of it is in {name!r}")

    @staticmethod
    def _norm(rank: _Rank) -> float:
        summaries = [each.summary for each in rank.local.values()]
        if any(each.nonfinite for each in summaries):
            return 0.0
        scale = rank.member.version.meta.get(LOSS_SCALE)
        return math.hypot(*(each.norm for each in summaries)) / (scale if isinstance(scale, float) and scale else 1.0)


def _duplicates(step: int, ranks: list[_Rank]) -> Iterator[Blame]:
    alike = defaultdict[object, list[int]](list)
    for rank in ranks:
        summaries = {path: each.summary for path, each in rank.local.items()}
        if any(each.norm for each in summaries.values()) and not any(each.nonfinite for each in summaries.values()):
            alike[frozenset((path, each.digest) for path, each in summaries.items())].append(rank.number)
    for numbers in alike.values():
        if len(numbers) > 1:
            yield Blame(step, tuple(numbers), "duplicate", None, "local gradients are equal, as from the same batch")


def _drifts(step: int, ranks: list[_Rank]) -> Iterator[Blame]:
    """Among the ranks that hold the same part of a weight, the majority is right, or else those that made no edit."""
    copies = defaultdict[tuple[str, object], dict[bytes, list[_Rank]]](lambda: defaultdict(list))
    for rank in ranks:
        for name, digest in rank.weights.items():
            copies[name, rank.member.rank.shards.get(name)][digest].append(rank)
    drifted = defaultdict[tuple[int, ...], list[str]](list)
    for (name, _), sides in copies.items():
        if len(sides) > 1:
            standing = {digest: (len(side), not side[0].was_edited(name)) for digest, side in sides.items()}
            right = [digest for digest in sides if standing[digest] == max(standing.values())]
            wrong = [rank.number for digest in sides if [digest] != right for rank in sides[digest]]
            drifted[tuple(sorted(wrong))].append(name)
    for numbers, names in drifted.items():
        edited = any(rank.was_edited(names[0]) for rank in ranks if rank.number in numbers)
        how = ", after a change outside the optimizer" * edited
        yield Blame(
            step, numbers, "drift", names[0], f"the copies of {listed(list(map(repr, names)))} have parted{how}"
        )


class _Reference:
    """Only the first difference counts: after its all-reduce, every rank differs."""

    def __init__(self, steps: Iterator[tuple[int, list[_Rank]]], name: str) -> None:
        self._steps, self._name = steps, name
        self._next = next(steps, None)
        self.has_compared = False

    def find(self, step: int, ranks: list[_Rank]) -> Iterator[Blame]:
        while self._next and self._next[0] < step:
            self._next = next(self._steps, None)
        theirs = {rank.number: rank.local for rank in self._next[1]} if self._next and self._next[0] == step else {}
        firsts = {}
        for rank in ranks:
            other = theirs.get(rank.number, {})
            shared = [(each, other[path]) for path, each in rank.local.items() if path in other]
            self.has_compared |= bool(shared)
            if name := next((a.name for a, b in shared if a.summary.digest != b.summary.digest), None):
                firsts[rank.number] = name
        if firsts:
            self._next, name = None, next(iter(firsts.values()))
            others = "the other ranks' do not" if len(firsts) < len(ranks) else "as all ranks do, try `diverge`"
            what = f"local gradients differ from those in {self._name!r}, first at {name!r}; {others}"
            yield Blame(step, tuple(firsts), "differs", name, what)


def _named(ranks: tuple[int, ...]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {listed(list(map(str, ranks)), 8)}"
