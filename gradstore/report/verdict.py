"""The top of a report on two runs: why they differ in one sentence, and a map of the differences."""

import math
from collections.abc import Sequence

import numpy as np

from gradstore.analysis import diff
from gradstore.analysis.series import Series
from gradstore.report import figures
from gradstore.report.page import MAX_ROWS, Markup, chart, note, section, table, tag, truncation_note
from gradstore.report.runs import Run
from gradstore.report.tables import DIFFERENCE_HEADER, difference_row
from gradstore.runtime.forks import no_fork
from gradstore.runtime.text import counted
from gradstore.store import Store
from gradstore.tensorlogic import Divergence
from gradstore.values.dtypes import Array

TITLE = "Where they part"
STEPS_BEFORE, STEPS_AFTER = 5, 75
NAMED_ROWS, BANDS = 14, 10


def agreement(sentence: str) -> Markup:
    return section(TITLE, tag("p", sentence, class_="verdict fine"))


def divergence(stores: Sequence[Store], a: Run, b: Run, found: Divergence) -> Markup:
    with no_fork():
        values = [
            diff.value_at(store, f"{run.span.head.link}@{found.step}")
            for store, run in zip(stores, (a, b), strict=True)
        ]
        names = set(found.tensors)
        differences = diff.measured(
            values[0], values[1], (each for each in diff.differences(values[0], values[1]) if each.name in names)
        )
    names_in_order, steps, gaps = _gaps(a.series, b.series, found.step)
    measured = {each.name: min(each.relative_l2, 1e9) for each in differences if each.relative_l2 and not each.lossy}
    column = np.searchsorted(steps, found.step)
    gaps[:, column] = np.fmax(gaps[:, column], [measured.get(name, math.nan) for name in names_in_order])
    ranking = _ranking(found, names_in_order, gaps[:, column])
    parts = [tag("p", f"At step {found.step}: {found.summary}.", class_="verdict")]
    parts += [tag("p", f"{each}.") for each in found.details]
    if (gaps >= 0).any():
        parts += _map(found, ranking, names_in_order, steps, gaps)
    if differences:
        differences.sort(key=lambda each: ranking.get(each.name, len(ranking)))
        rows = table(DIFFERENCE_HEADER, map(difference_row, differences[:MAX_ROWS]), "differences")
        parts += [tag("h3", f"{counted(len(differences), 'difference')} at step {found.step}"), rows]
    if any(each.kind == "changed" and each.differing is None for each in differences):
        parts.append(
            note("A difference is measured only if both runs still have the tensor's payload, or a trusted tape.")
        )
    return section(TITLE, *parts, *truncation_note(len(differences), "diff"))


def _gaps(a: Series, b: Series, step: int) -> tuple[list[str], Array, Array]:
    """For the steps around `step`, a lower bound of each tensor's relative difference; NaN where the bits are equal."""
    steps, columns_a, columns_b = np.intersect1d(a.steps, b.steps, return_indices=True)
    at = int(np.searchsorted(steps, step))
    window, names = slice(max(at - STEPS_BEFORE, 0), at + STEPS_AFTER), list(a.tensors.rows | b.tensors.rows)

    def read(series: Series, columns: Array, field: str) -> Array:
        matrix = np.vstack([series.tensors[field][:, columns[window]], np.full(len(steps[window]), np.nan)])
        return np.asarray(matrix[[series.tensors.rows.get(name, -1) for name in names]])

    (x, y), digests, counts = (
        (read(a, columns_a, field), read(b, columns_b, field)) for field in ("norm", "digest", "nonfinite")
    )
    with np.errstate(all="ignore"):
        gaps = np.where(counts[0] == counts[1], np.nan_to_num(abs(x - y) / np.maximum(x, y)), 1.0)
    is_equal = (digests[0] == digests[1]) | (np.isnan(x) & np.isnan(y))
    return names, steps[window], np.where(is_equal, np.nan, gaps)


def _ranking(found: Divergence, names: list[str], first_gaps: Array) -> dict[str, int]:
    """Each tensor's place, the likeliest culprit first."""
    sizes, differing = dict(zip(names, np.nan_to_num(first_gaps, nan=-1).tolist(), strict=True)), set(found.tensors)

    def key(name: str) -> tuple[bool, float, bool, float]:
        return not _is_in_module(name, found), -found.ratios.get(name, 0), name not in differing, -sizes[name]

    return {name: place for place, name in enumerate(sorted(names, key=key))}


def _is_in_module(name: str, found: Divergence) -> bool:
    return bool(found.module) and name.startswith(f"{found.module}.")


def _map(found: Divergence, ranking: dict[str, int], names: list[str], steps: Array, gaps: Array) -> list[Markup]:
    """The likeliest culprits get a row each. The other tensors share rows, in the model's order."""
    named = list(ranking)[: NAMED_ROWS if len(names) > NAMED_ROWS + BANDS else None]
    rest = [row for row, name in enumerate(names) if ranking[name] >= len(named)]
    groups = [[names.index(name)] for name in named] + [each.tolist() for each in np.array_split(rest, BANDS) if rest]
    cells = np.array([np.fmax.reduce(gaps[group]) for group in groups])
    text = "The likeliest culprits are on top, and white means equal bits, or no gradient in either run. "
    if rest:
        text += f"The other {len(rest):,} tensors share the last rows, which show their largest difference. "
    text += "After the first step, a difference is that of the tensors' norms, so the true one may be larger."
    figure = figures.difference_map([[names[row] for row in group] for group in groups], steps, cells, found.step)
    return [chart("differences", figure), note(text)]
