"""`blame`: find the faulty rank of a distributed run, from digests and statistics alone."""

import math
import warnings
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from heapq import merge
from itertools import groupby, repeat
from statistics import median, median_low
from typing import Literal

from gradstore.analysis.arguments import Span, span_of
from gradstore.analysis.ranks import Member, any_rank, check_launch, member_at, rank_refs, split
from gradstore.analysis.scan import SPIKE_FACTOR, check_spike_factor, expected_overflows
from gradstore.analysis.series import read_series
from gradstore.errors import InvalidInputError
from gradstore.history.ancestry import onward
from gradstore.history.content import Summary
from gradstore.history.revisions import Revision
from gradstore.history.version import Version, node_of
from gradstore.history.walk import Progress, check_progress
from gradstore.runs.attachments import EDITS, LOCAL, LOSS_SCALE, SETTINGS, stored_weight_digests
from gradstore.runs.ranks import rank_of
from gradstore.runtime.forks import no_fork
from gradstore.runtime.lazy import lazy
from gradstore.runtime.text import listed
from gradstore.store import Store

BASELINE_STEPS = 20


@dataclass(frozen=True, slots=True)
class Blame:
    """A fault that began at `step`. `ranks` has several ranks if all were faulty, or if the culprit is unknown."""

    step: int
    ranks: tuple[int, ...]
    kind: Literal["nonfinite", "spike", "duplicate", "differs", "drift"]
    tensor: str | None
    message: str

    def __str__(self) -> str:
        ranks = f"rank{'s' * (len(self.ranks) > 1)} {listed(list(map(str, self.ranks)), 8)}"
        return f"step {self.step}: {ranks}: {self.message}"


def blame(
    store: Store,
    revision: Revision,
    *,
    against: Revision | None = None,
    spike_factor: float = SPIKE_FACTOR,
    progress: Progress | None = None,
) -> list[Blame]:
    """List, in step order, the ranks whose local gradients were faulty or whose weights drifted from the others'.

    `revision` is the run's name as it was given to `record`. Checking the gradients requires
    `record(rank_fingerprints=True)`. A spike is a local norm above `spike_factor` times the other ranks'. `against` is
    a run that should be equal bit for bit; the ranks whose gradients first differ from it are listed too.

    Raises InvalidInputError if the run is not distributed, and NotFoundError if the store lacks a rank's ref.

        print(*tl.blame(store, "run"), sep="\\n")
    """
    check_progress(progress)
    factor, spans = check_spike_factor(spike_factor), _rank_spans(store, revision)
    with no_fork():
        reference = None if against is None else _ReferenceRun(store, against)
        series = read_series(spans[0], ("norm",))
        overflow_steps = set(series.steps[expected_overflows(series)].tolist())
        findings, ongoing, has_gradients = [], set[object](), False
        recent_norms = defaultdict[frozenset[str], deque[float]](lambda: deque(maxlen=BASELINE_STEPS))
        for step, ranks in _steps(spans):
            has_gradients |= any(rank.gradients for rank in ranks)
            found = [] if step in overflow_steps else list(_nonfinite(step, ranks))
            found += [*_spikes(step, ranks, factor, recent_norms), *_duplicates(step, ranks), *_drifts(step, ranks)]
            found += reference.differences(step, ranks) if reference else ()
            findings += [each for each in found if _episode(each) not in ongoing]
            ongoing = set(map(_episode, found))
            if progress:
                progress(step, spans[0].head.step)
    if reference and not reference.has_compared:
        raise InvalidInputError("against= needs a step that both runs have recorded with rank_fingerprints=True")
    if not has_gradients:
        message = "only the weights were compared; record with rank_fingerprints=True to check each rank's gradients"
        warnings.warn(message, stacklevel=2)
    return findings


class _RankStep:
    """What one rank recorded at one step."""

    def __init__(self, member: Member) -> None:
        self.number, self.shards, self.version = member.rank.number, member.rank.shards, member.version
        self._node = node_of(member.version)

    @lazy
    def weight_digests(self) -> dict[str, bytes]:
        return {name: digest for name, (digest, _) in stored_weight_digests(self._node)["weights"].items()}

    @lazy
    def gradients(self) -> dict[str, Summary]:
        """The summary of each local gradient by "BACKWARD_PASS/NAME", in the order in which they were computed."""
        local = self._node.attachments.get(LOCAL)
        return {path: local.summaries[each.arrays[0]] for path, each in local.schema.tensors.items()} if local else {}

    def was_edited(self, name: str) -> bool:
        edits = self._node.attachments.get(EDITS)
        return bool(edits and name in edits.schema.tensors)


def _tensor_name(path: str) -> str:
    return path.partition("/")[2]


def _rank_spans(store: Store, revision: Revision) -> list[Span]:
    name, suffix = split(revision)
    first = member_at(store, *split(any_rank(store, revision)))
    if first.ref != first.rank.ref(name):
        raise InvalidInputError(f"{name} is not the name of a run of several ranks; use the name given to `record`")
    stop = first.version.step + 1 if suffix else None
    return [span_of(store, ref, stop=stop) for ref in rank_refs(store, name, first.rank)]


def _steps(spans: list[Span]) -> Iterator[tuple[int, list[_RankStep]]]:
    """Each step of rank 0, with every rank that has that step. After a crash, some ranks end earlier than others."""
    histories = (zip(repeat(span.where), map(Version, onward(span.head, span.height))) for span in spans)
    for step, group in groupby(merge(*histories, key=lambda each: each[1].step), lambda each: each[1].step):
        members = [Member(ref, version, rank) for ref, version in group if (rank := rank_of(version))]
        if len({SETTINGS in each.version.attachments for each in members}) > 1:  # new ranks joined a resumed run here
            continue
        if members and members[0].rank.number == 0:
            members = [each for each in members if each.rank.number < members[0].rank.world]
            check_launch(members)
            yield step, list(map(_RankStep, members))


def _episode(found: Blame) -> object:
    """A key that stays equal while a fault lasts. Non-finite values and drift spread, so their key omits the ranks."""
    return found.kind if found.kind in ("nonfinite", "drift") else (found.kind, found.ranks)


def _nonfinite(step: int, ranks: list[_RankStep]) -> Iterator[Blame]:
    bad = [(rank.number, path) for rank in ranks for path, summary in rank.gradients.items() if summary.nonfinite]
    if bad:
        numbers, name = tuple(dict(bad)), _tensor_name(bad[0][1])
        others = "; the other ranks' were finite" if len(numbers) < len(ranks) else ", on every rank"
        yield Blame(step, numbers, "nonfinite", name, f"local gradients turned non-finite at {name!r}{others}")


def _spikes(
    step: int, ranks: list[_RankStep], factor: float, recent_norms: dict[frozenset[str], deque[float]]
) -> Iterator[Blame]:
    """Compare each rank's norm with the median over the ranks of its pipeline stage, which hold the same weights.

    The baseline is never below the median of recent steps, or one small norm would make the other ranks look faulty.
    """
    stages = defaultdict[frozenset[str], dict[_RankStep, float]](dict)
    for rank in ranks:
        if norm := _unscaled_norm(rank):
            stages[frozenset(rank.weight_digests)][rank] = norm
    for stage, norms in stages.items():
        if len(norms) < 2:
            continue
        typical = median_low(norms.values())
        baseline = max(typical, median(recent_norms[stage] or [0.0]))
        recent_norms[stage].append(typical)
        for rank, norm in norms.items():
            if norm > factor * baseline:
                name = _tensor_name(max(rank.gradients.items(), key=lambda item: item[1].norm)[0])
                what = f"the norm of the local gradients, {norm:.3g}, is {norm / baseline:.3g} times the other ranks'"
                yield Blame(step, (rank.number,), "spike", name, f"{what}; the largest gradient is {name!r}")


def _unscaled_norm(rank: _RankStep) -> float:
    """The norm of all local gradients without a GradScaler's factor, or 0 if any value is not finite."""
    if any(summary.nonfinite for summary in rank.gradients.values()):
        return 0.0
    norm, scale = math.hypot(*(each.norm for each in rank.gradients.values())), rank.version.meta.get(LOSS_SCALE)
    return norm / scale if isinstance(scale, float) and scale else norm


def _duplicates(step: int, ranks: list[_RankStep]) -> Iterator[Blame]:
    by_digests = defaultdict[object, list[int]](list)
    for rank in filter(_unscaled_norm, ranks):
        by_digests[frozenset((path, each.digest) for path, each in rank.gradients.items())].append(rank.number)
    for numbers in by_digests.values():
        if len(numbers) > 1:
            yield Blame(step, tuple(numbers), "duplicate", None, "local gradients are equal, as if from the same batch")


def _drifts(step: int, ranks: list[_RankStep]) -> Iterator[Blame]:
    """Compare the copies of each weight or shard. The majority is trusted; on a tie, the ranks that made no edit."""
    copies = defaultdict[tuple[str, object], dict[bytes, list[_RankStep]]](lambda: defaultdict(list))
    for rank in ranks:
        for name, digest in rank.weight_digests.items():
            copies[name, rank.shards.get(name)][digest].append(rank)
    drifted = defaultdict[tuple[int, ...], list[str]](list)
    for (name, _), groups in copies.items():
        if len(groups) > 1:
            scores = {digest: (len(group), not group[0].was_edited(name)) for digest, group in groups.items()}
            best = [digest for digest in groups if scores[digest] == max(scores.values())]
            suspects = [rank.number for digest in groups if [digest] != best for rank in groups[digest]]
            drifted[tuple(sorted(suspects))].append(name)
    for numbers, names in drifted.items():
        message = f"the copies of {listed(list(map(repr, names)))} have drifted apart"
        if any(rank.was_edited(names[0]) for rank in ranks if rank.number in numbers):
            message += ", after a change outside the optimizer"
        yield Blame(step, numbers, "drift", names[0], message)


class _ReferenceRun:
    """The run given as `against`. Only the first difference is reported: after its all-reduce, every rank differs."""

    def __init__(self, store: Store, revision: Revision) -> None:
        self._steps, self._name = _steps(_rank_spans(store, revision)), split(revision)[0]
        self._next = next(self._steps, None)
        self.has_compared = False

    def differences(self, step: int, ranks: list[_RankStep]) -> Iterator[Blame]:
        while self._next and self._next[0] < step:
            self._next = next(self._steps, None)
        if not self._next or self._next[0] != step:
            return
        expected = {(r.number, path): each.digest for r in self._next[1] for path, each in r.gradients.items()}
        actual = {(r.number, path): each.digest for r in ranks for path, each in r.gradients.items()}
        self.has_compared |= not expected.keys().isdisjoint(actual)
        if bad := [key for key, digest in actual.items() if expected.get(key, digest) != digest]:
            self._next, numbers, name = None, tuple(dict(bad)), _tensor_name(bad[0][1])
            others = "the other ranks match" if len(numbers) < len(ranks) else "every rank differs, so try `diverge`"
            what = f"local gradients differ from those in {self._name!r}, first at {name!r}; {others}"
            yield Blame(step, numbers, "differs", name, what)
