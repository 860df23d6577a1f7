"""`scan`: find where a run went wrong, from its stored statistics alone."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

import numpy as np

from gradstore.analysis import signals
from gradstore.analysis.arguments import Names, Span, check_number, span_of
from gradstore.analysis.nonfinite import first_nonfinite
from gradstore.analysis.origins import Origin, earliest
from gradstore.analysis.ranks import any_rank, ranks_at
from gradstore.analysis.series import Series, read_series
from gradstore.history.ancestry import newest_before
from gradstore.history.revisions import Revision
from gradstore.history.walk import Progress
from gradstore.runs.attachments import LOSS_SCALE, SKIPPED
from gradstore.runs.observations import Phase, StepObservations, read_observations
from gradstore.runtime.forks import no_fork
from gradstore.runtime.text import counted
from gradstore.store import Store
from gradstore.values.dtypes import Array

FIELDS = ("norm", "nonfinite", "digest")
SPIKE_FACTOR = 8.0
FALSE_ALARM_RATE = 0.01
"""The accepted probability, over a whole scan, of reporting a tensor that was only idle by chance."""
OVERFLOW_MARGIN = 4
"""An overflow is expected at a loss scale within this factor of the highest scale that worked."""

Kind = Literal["nonfinite", "spike", "vanished", "frozen"]


@dataclass(frozen=True, slots=True)
class Finding:
    """A fault in one tensor that lasted from `step` to `last_step`."""

    step: int
    tensor: str
    kind: Kind
    last_step: int
    message: str
    origin: bool = False
    """Whether this was the first non-finite gradient of the backward pass. Requires `record(backward=True)`."""
    module: str | None = None
    """The module in which the step's non-finite values began. Requires `record(modules=True)`."""
    phase: Phase | None = None
    """The phase in which they began. Requires `record(modules=True)`."""
    rank: int | None = None
    """In a run of several ranks, the only one in which they began."""

    def __str__(self) -> str:
        return f"step {self.step}: {self.tensor!r}: {self.message}"


def scan(
    store: Store,
    revision: Revision,
    *,
    names: Names = None,
    spike_factor: float = SPIKE_FACTOR,
    all_overflows: bool = False,
    progress: Progress | None = None,
) -> list[Finding]:
    """List a run's non-finite values, spikes, and vanished or frozen tensors: by step, the likeliest cause first.

    `names` selects tensors by name or pattern. A spike is a norm above `spike_factor` times the running median.
    `all_overflows` also reports the overflows that a GradScaler causes while it searches for its scale. Raises
    NotFoundError for an unknown revision or name.

        print(*tl.scan(store, "run"), sep="\\n")
    """
    factor = check_spike_factor(spike_factor)
    span = span_of(store, any_rank(store, revision))
    return scan_series(span, read_series(span, FIELDS, names, progress), factor, all_overflows)


def check_spike_factor(spike_factor: float) -> float:
    return check_number("spike_factor", spike_factor, "above 1", math.nextafter(1, 2))


def scan_series(
    span: Span, series: Series, spike_factor: float = SPIKE_FACTOR, all_overflows: bool = False
) -> list[Finding]:
    """`series` must have been read from `span` with `FIELDS`."""
    with no_fork(), np.errstate(all="ignore"):
        scanner = _Scanner(span, series, spike_factor, all_overflows)
        found = [each for name in series.tensors.rows | series.backward.rows for each in scanner.scan_tensor(name)]
    return [finding for _, finding in sorted(found, key=lambda each: (each[1].step, each[0]))]


def group_findings(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Group findings by step and kind, since one fault usually shows in many tensors."""
    return [list(group) for _, group in groupby(findings, lambda each: (each.step, each.kind))]


def _skipped(series: Series) -> Array:
    return np.array([meta.get(SKIPPED) is True for meta in series.metas], bool)


def expected_overflows(series: Series) -> Array:
    """A mask of the skipped steps that are normal for a GradScaler.

    A scaler starts with too high a scale, and later keeps trying higher ones. Once it has found the highest scale that
    works, it stays so close to that limit that a batch with large gradients overflows. An overflow far below the
    limit, or with a non-finite loss, is a fault.
    """
    skipped = _skipped(series)
    if not skipped.any():
        return skipped
    scales, expected = series.meta_numbers(LOSS_SCALE), np.zeros_like(skipped)
    applied = np.flatnonzero(~skipped & ~np.isnan(scales))
    working_scale, limit = scales[applied[0]] if len(applied) else math.inf, math.inf
    for first, last in signals.intervals(skipped):
        expected[first : last + 1] = scales[first : last + 1] > min(working_scale, limit / OVERFLOW_MARGIN)
        if (following := np.searchsorted(applied, last)) < len(applied):
            limit = scales[applied[following]] if scales[first] > working_scale else limit
            working_scale = scales[applied[following]]
    losses = (meta.get("loss") for meta in series.metas)
    return np.where([isinstance(loss, float) and not math.isfinite(loss) for loss in losses], False, expected)


_Sortable = tuple[tuple[int, float], Finding]
"""A finding, after the key that orders it within its step."""


class _Scanner:
    def __init__(self, span: Span, series: Series, spike_factor: float, all_overflows: bool) -> None:
        self._span = span
        self._origins: dict[int, tuple[Origin, int | None]] = {}
        self._series, self._spike_factor, self._skipped = series, spike_factor, _skipped(series)
        count, tensors = len(series.steps), series.tensors
        self._ignored_overflows = np.zeros(count, bool) if all_overflows else expected_overflows(series)
        self._chance = FALSE_ALARM_RATE / max(count * len(tensors.rows), 1)
        # Skipped, non-finite and empty steps say nothing about the size of a healthy gradient.
        is_nonfinite, is_empty = (tensors["nonfinite"] > 0).any(axis=0), np.isnan(tensors["norm"]).all(axis=0)
        self._is_finite = np.logical_not(is_nonfinite)
        self._is_usable = ~(self._skipped | is_nonfinite | is_empty)
        self._largest_norms = np.fmax.reduce(tensors["norm"], axis=0, initial=0.0)
        self._total_spiked = np.zeros(count, bool)
        for total in _norms_to_check(series.backward.total_norm(), tensors.total_norm()).values():
            columns = self._usable_columns(total)
            self._total_spiked[columns] = ~np.isnan(signals.spikes(total[columns], spike_factor, np.ones(count, bool)))

    def _origin_at(self, column: int) -> tuple[Origin, int | None]:
        """Where a step's observations say that its non-finite values began, and in which rank."""
        if column and not self._is_finite[column - 1] and not self._skipped[column - 1]:
            return Origin(), None  # they come from the weights that the step before has spoiled
        if column not in self._origins:
            earlier = np.flatnonzero(self._is_usable[:column])
            healthy = self._observations_at(earlier[-1])[0] if len(earlier) else None
            ranks = self._observations_at(column)
            origins = [first_nonfinite(each, healthy) if each else Origin() for each in ranks]
            origin, rank = earliest(origins, None if all(ranks) else Origin())
            if origin.source != "data" and column and np.diff(self._series.steps[column - 1 : column + 1]) > 1:
                origin, rank = Origin(reason="they may have begun in an earlier step that is not recorded"), None
            self._origins[column] = origin, rank
        return self._origins[column]

    def _observations_at(self, column: int) -> list[StepObservations | None]:
        node = newest_before(self._span.head, int(self._series.steps[column]) + 1)
        return (
            [read_observations(each) if each else None for each in ranks_at(node, self._span.where)] if node else [None]
        )

    def _usable_columns(self, norms: Array) -> Array:
        return np.flatnonzero(self._is_usable & (norms > 0) & np.isfinite(norms))

    def scan_tensor(self, name: str) -> Iterator[_Sortable]:
        series, missing = self._series, np.full(len(self._series.steps), np.nan)
        row, backward_row = series.tensors.rows.get(name), series.backward.rows.get(name)
        norms, counts, digests = (missing if row is None else series.tensors[field][row] for field in FIELDS)
        backward_norms = missing if backward_row is None else series.backward["norm"][backward_row]
        yield from self._nonfinite(name, counts, np.isinf(backward_norms))
        for title, each in _norms_to_check(backward_norms, norms).items():
            yield from self._spikes(name, each, title)
        yield from self._vanished(name, norms)
        yield from self._frozen(name, norms, digests)

    def _nonfinite(self, name: str, counts: Array, bad_in_backward: Array) -> Iterator[_Sortable]:
        columns = np.flatnonzero((~np.isnan(counts) | bad_in_backward) & ~self._ignored_overflows)
        for interval in signals.intervals(((counts > 0) | bad_in_backward)[columns]):
            first, last = columns[list(interval)]
            order = self._series.backward_orders.get(first, [])
            what = counted(int(counts[first]), "non-finite value") if counts[first] > 0 else "non-finite values"
            position = order.index(name) if bad_in_backward[first] else math.inf
            is_first = bool(bad_in_backward[first]) and name == self._first_nonfinite(first, order)
            if order and not bad_in_backward[first]:
                what += ", which appeared after the backward pass, perhaps from clipping"
            origin, rank = self._origin_at(first)
            if is_first and position and not origin.phase:  # the observations are more exact than the backward norms
                what += f"; they began here, and {order[int(position) - 1]!r} before it in the backward pass was finite"
            elif is_first and not origin.phase:
                what += " from the start of the backward pass, so the forward pass or the loss may be the cause"
            reason = origin.reason if rank is None else f"on rank {rank} {origin.reason}"
            notes = [what, reason, origin.advice, "the step was skipped" if self._skipped[first] else ""]
            finding = self._finding(name, "nonfinite", first, last, "; ".join(filter(None, notes)))
            yield (0, position), replace(finding, origin=is_first, module=origin.module, phase=origin.phase, rank=rank)

    def _first_nonfinite(self, column: int, order: list[str]) -> str | None:
        rows, norms = self._series.backward.rows, self._series.backward["norm"][:, column]
        return next((name for name in order if name in rows and np.isinf(norms[rows[name]])), None)

    def _spikes(self, name: str, norms: Array, title: str) -> Iterator[_Sortable]:
        columns = self._usable_columns(norms)
        baselines = signals.spikes(norms[columns], self._spike_factor, self._total_spiked[columns])
        for first, last in signals.intervals(~np.isnan(baselines)):
            ratio = norms[columns[first]] / baselines[first]
            times = f"{ratio:,.0f}" if 100 <= ratio < 1e6 else f"{ratio:.3g}"
            what = f"its {title}, {norms[columns[first]]:.3g}, is {times} times the running median"
            yield (1, -ratio), self._finding(name, "spike", columns[first], columns[last], what)

    def _vanished(self, name: str, norms: Array) -> Iterator[_Sortable]:
        if not len(alive := self._usable_columns(norms)):
            return
        is_gone = ~(norms > 0)
        is_gone[alive] = signals.collapses(norms[alive]) | signals.fades(norms[alive], self._largest_norms[alive])
        columns = alive[0] + np.flatnonzero(self._is_usable[alive[0] :])
        for interval in signals.unlikely_intervals(is_gone[columns], self._chance):
            first, last = columns[list(interval)]
            before, norm = norms[alive[np.searchsorted(alive, first) - 1]], norms[first]
            now = "it is missing" if np.isnan(norm) else f"its norm is {norm:.3g}" if norm else "it is all zeros"
            yield (2, 0), self._finding(name, "vanished", first, last, f"{now}, after a norm of {before:.3g}")

    def _frozen(self, name: str, norms: Array, digests: Array) -> Iterator[_Sortable]:
        columns = np.flatnonzero(self._is_usable & (norms > 0))
        repeats = digests[columns[1:]] == digests[columns[:-1]]
        for first, last in signals.unlikely_intervals(repeats, self._chance):
            if first:  # a tensor that is constant from the start, such as a buffer, is not a fault
                what = f"it repeats step {self._series.steps[columns[first]]} bit for bit"
                yield (3, 0), self._finding(name, "frozen", columns[first + 1], columns[last + 1], what)

    def _finding(self, name: str, kind: Kind, first: int, last: int, message: str) -> Finding:
        return Finding(int(self._series.steps[first]), name, kind, int(self._series.steps[last]), message)


def _norms_to_check(backward_norms: Array, norms: Array) -> dict[str, Array]:
    """Clipping hides spikes, so a step that has a backward norm is judged by that. Each kind gets its own baseline."""
    return {"backward norm": backward_norms, "norm": np.where(np.isnan(backward_norms), norms, np.nan)}
