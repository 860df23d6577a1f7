"""`scan`: find where a run went wrong, from its stored statistics alone."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

import numpy as np

from gradstore.analysis import signals
from gradstore.analysis.options import number
from gradstore.analysis.overflows import provoked
from gradstore.analysis.series import Series, total_norm
from gradstore.analysis.span import span_of
from gradstore.history.revisions import Revision
from gradstore.history.walk import Progress
from gradstore.runs.attachments import SKIPPED
from gradstore.runtime.text import counted
from gradstore.store import Store
from gradstore.values.dtypes import Array

FIELDS = ("norm", "nonfinite", "digest")
SPIKE_FACTOR = 8.0
FALSE_ALARMS = 0.01
"""How often in a whole scan chance may leave a tensor idle for long enough to be reported."""

Kind = Literal["nonfinite", "spike", "vanished", "frozen"]


@dataclass(frozen=True, slots=True)
class Finding:
    """Something that happened to one tensor, from `step` to `last_step`."""

    step: int
    tensor: str
    kind: Kind
    last_step: int
    message: str
    origin: bool = False
    """Whether the backward pass met the non-finite values here first; that takes `record(backward=True)`."""

    def __str__(self) -> str:
        return f"step {self.step}: {self.tensor!r}: {self.message}"


def scan(
    store: Store,
    revision: Revision,
    *,
    names: str | Iterable[str] | None = None,
    spike_factor: float = SPIKE_FACTOR,
    all_overflows: bool = False,
    progress: Progress | None = None,
) -> list[Finding]:
    """Non-finite values, spikes, and tensors that vanished or froze: by step, and within one the likeliest cause first.

    `all_overflows` also reports those that a GradScaler provokes while it searches for its scale.
    """
    factor = number("spike_factor", spike_factor, "above 1", math.nextafter(1, 2))
    return findings_of(span_of(store, revision).series(FIELDS, names, progress), factor, all_overflows)


def findings_of(series: Series, spike_factor: float = SPIKE_FACTOR, all_overflows: bool = False) -> list[Finding]:
    """Of a series that has the `FIELDS`."""
    with np.errstate(all="ignore"):
        scanner = _Scanner(series, spike_factor, all_overflows)
        ranked = [each for name in series.tensors.rows | series.backward.rows for each in scanner.examine(name)]
    return [finding for _, finding in sorted(ranked, key=lambda each: (each[1].step, each[0]))]


def group_findings(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Those of one step and kind together, since what goes wrong most often does so in many tensors."""
    return [list(group) for _, group in groupby(findings, lambda each: (each.step, each.kind))]


_Ranked = tuple[tuple[int, float], Finding]


class _Scanner:
    def __init__(self, series: Series, spike_factor: float, all_overflows: bool) -> None:
        self._series, self._spike_factor = series, spike_factor
        count = len(series.steps)
        self._skipped = np.array([meta.get(SKIPPED) is True for meta in series.metas], bool)
        self._counts = np.ones(count, bool) if all_overflows else ~provoked(series, self._skipped)
        self._chance = FALSE_ALARMS / max(count * len(series.tensors.rows), 1)
        # A step that was skipped, or is not finite, says nothing of how large a healthy gradient is.
        self._is_sound = ~self._skipped & ~(series.tensors["nonfinite"] > 0).any(axis=0)
        self._is_sound &= ~np.isnan(series.tensors["norm"]).all(axis=0)
        self._largest = np.fmax.reduce(series.tensors["norm"], axis=0, initial=0.0)
        self._is_general = np.zeros(count, bool)
        for total in self._before_and_after_clipping(total_norm(series.backward), total_norm(series.tensors)):
            columns = self._measured(total)
            self._is_general[columns] = ~np.isnan(signals.spikes(total[columns], spike_factor, np.ones(count, bool)))

    @staticmethod
    def _before_and_after_clipping(raw: Array, norms: Array) -> tuple[Array, Array]:
        """Clipping hides a spike, so the backward pass's norms count where there are any. The two share no baseline."""
        return raw, np.where(np.isnan(raw), norms, np.nan)

    def _measured(self, norms: Array) -> Array:
        return np.flatnonzero(self._is_sound & (norms > 0) & np.isfinite(norms))

    def examine(self, name: str) -> Iterator[_Ranked]:
        series, nothing = self._series, np.full(len(self._series.steps), np.nan)
        row, backward_row = series.tensors.rows.get(name), series.backward.rows.get(name)
        norms, counts, digests = (nothing if row is None else series.tensors[field][row] for field in FIELDS)
        raw = nothing if backward_row is None else series.backward["norm"][backward_row]
        is_raw_bad = np.isinf(raw)
        yield from self._nonfinite(name, counts, is_raw_bad)
        for which, each in zip(("backward norm", "norm"), self._before_and_after_clipping(raw, norms), strict=True):
            yield from self._spikes(name, each, which)
        yield from self._vanished(name, norms)
        yield from self._frozen(name, norms, digests)

    def _nonfinite(self, name: str, counts: Array, is_raw_bad: Array) -> Iterator[_Ranked]:
        columns = np.flatnonzero((~np.isnan(counts) | is_raw_bad) & self._counts)
        for first, last in _spans(columns, signals.stretches(((counts > 0) | is_raw_bad)[columns])):
            order = self._series.backward_orders.get(first, [])
            count = counts[first]
            what = counted(int(count), "non-finite value") if count > 0 else "non-finite values"
            place, origin = math.inf, False
            if is_raw_bad[first]:
                place, origin = order.index(name), name == self._origin(first, order)
            elif order:
                what += ", which came after the backward pass, as from clipping"
            if origin and place:
                what += f"; they began here, and {order[int(place) - 1]!r} before it in the backward pass was finite"
            elif origin:
                what += " from the start of the backward pass, so the forward pass or the loss may be the cause"
            what += "; the step was skipped" * bool(self._skipped[first])
            yield (0, place), self._finding(name, "nonfinite", first, last, what, origin)

    def _origin(self, column: int, order: list[str]) -> str | None:
        backward = self._series.backward
        norms = backward["norm"][:, column]
        return next((name for name in order if name in backward.rows and np.isinf(norms[backward.rows[name]])), None)

    def _spikes(self, name: str, norms: Array, which: str) -> Iterator[_Ranked]:
        columns = self._measured(norms)
        baselines = signals.spikes(norms[columns], self._spike_factor, self._is_general[columns])
        for first, last in signals.stretches(~np.isnan(baselines)):
            norm, baseline = norms[columns[first]], baselines[first]
            what = f"its {which}, {norm:.3g}, is {_ratio(norm / baseline)} times the running median"
            yield (1, -norm / baseline), self._finding(name, "spike", columns[first], columns[last], what)

    def _vanished(self, name: str, norms: Array) -> Iterator[_Ranked]:
        if not len(alive := self._measured(norms)):
            return
        is_gone = ~(norms > 0)
        is_gone[alive] = signals.collapses(norms[alive]) | signals.fades(norms[alive], self._largest[alive])
        columns = alive[0] + np.flatnonzero(self._is_sound[alive[0] :])
        for first, last in _spans(columns, signals.unlikely_stretches(is_gone[columns], self._chance)):
            before, norm = norms[alive[np.searchsorted(alive, first) - 1]], norms[first]
            now = "it is missing" if np.isnan(norm) else f"its norm is {norm:.3g}" if norm else "it is all zeros"
            yield (2, 0), self._finding(name, "vanished", first, last, f"{now}, after a norm of {before:.3g}")

    def _frozen(self, name: str, norms: Array, digests: Array) -> Iterator[_Ranked]:
        columns = np.flatnonzero(self._is_sound & (norms > 0))
        repeats = digests[columns[1:]] == digests[columns[:-1]]
        for first, last in signals.unlikely_stretches(repeats, self._chance):
            if first:  # or it has been constant from the start, as a buffer may be
                what = f"it repeats step {self._series.steps[columns[first]]} bit for bit"
                yield (3, 0), self._finding(name, "frozen", columns[first + 1], columns[last + 1], what)

    def _finding(self, name: str, kind: Kind, first: int, last: int, message: str, origin: bool = False) -> Finding:
        return Finding(int(self._series.steps[first]), name, kind, int(self._series.steps[last]), message, origin)


def _ratio(ratio: float) -> str:
    return f"{ratio:,.0f}" if 100 <= ratio < 1e6 else f"{ratio:.3g}"


def _spans(columns: Array, stretches: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    return ((int(columns[first]), int(columns[last])) for first, last in stretches)
