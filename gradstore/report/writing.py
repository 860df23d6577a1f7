"""Read the runs, assemble the report's page, and write it."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from gradstore.analysis.arguments import span_of
from gradstore.analysis.scan import group_findings
from gradstore.errors import InvalidInputError
from gradstore.history.revisions import Revision
from gradstore.history.walk import Progress, check_progress
from gradstore.report import figures, verdict
from gradstore.report.figures import RUN_COLOURS, Line, StepAxis, bucket_edges
from gradstore.report.graph import graph_around
from gradstore.report.page import MAX_ROWS, Markup, chart, document, note, section, table, tag, truncation_note
from gradstore.report.runs import Run, norm_gaps, read_run
from gradstore.report.tables import FINDING_HEADER, finding_row
from gradstore.runtime.disk import replacing
from gradstore.runtime.forks import no_fork
from gradstore.runtime.text import counted, share, size
from gradstore.store import Store
from gradstore.tensorlogic import diverge

MAX_ALARMS = 400

_DASHES = ("solid", "dot", "dash")


def write(
    store: Store,
    a: Revision,
    b: Revision | None = None,
    *,
    path: str | os.PathLike[str],
    other: Store | None = None,
    noise: Revision | None = None,
    progress: Progress | None = None,
) -> None:
    """Write an HTML report on run `a`, or on runs `a` and `b`, to `path` atomically.

    `other` is the store of `b`, if it is not `store`, and `noise` is passed to `diverge`. Raises InvalidInputError if
    `path` does not end in .html or its folder does not exist, NotFoundError for an unknown revision, and StorageError
    if writing fails.

        report.write(store, "good", "bad", path="runs.html")
    """
    check_progress(progress)
    target = Path(os.path.expanduser(path))
    if target.suffix.lower() not in (".html", ".htm"):
        raise InvalidInputError(f"a report is a web page; end {str(path)!r} in .html")
    if not os.path.isdir(target.parent) or os.path.isdir(target):
        raise InvalidInputError(f"cannot write {path}: it is a folder, or its folder does not exist")
    if other is not None and b is None:
        raise InvalidInputError("another store was given, but no second run to read from it")
    if noise is not None and b is None:
        raise InvalidInputError("a noise run was given, but no second run to judge by it")
    other = store if other is None else other
    with no_fork():
        spans = [span_of(store, a)] + ([] if b is None else [span_of(other, b)])
        runs = [read_run(span, progress) for span in spans]
        if len(runs) == 2 and runs[0].name == runs[1].name:
            runs[1].name += " (second)"
        step, answer = (None, _first_finding(runs[0])) if b is None else _verdict((store, other), (a, b), noise, runs)
        axis = StepAxis(min(int(run.series.steps[0]) for run in runs), max(span.head.step for span in spans), step)
        title = " and ".join(run.name for run in runs)
        sections = _curves(runs, axis), _heat_maps(runs, axis), _findings(runs), _sizes(runs), _branches(runs)
        page = document(f"{title} - gradstore", tag("h1", title), answer, _cards(runs), *sections)
    with replacing(path) as partial:
        partial.write_text(page, "utf-8")


def _cards(runs: Sequence[Run]) -> Markup:
    cards = []
    for run, colour in zip(runs, RUN_COLOURS, strict=False):
        steps, stored = run.series.steps, sum(each.stored for each in run.sizes.values())
        facts = (
            f"steps {steps[0]:,} to {steps[-1]:,}",
            counted(len(run.series.tensors.rows), "tensor"),
            f"{size(stored)} of payload",
            counted(len(group_findings(run.findings)), "finding"),
        )
        parts = tag("h2", run.name), tag("p", " \u00b7 ".join(facts)), note(str(run.span.head.link))
        cards.append(tag("div", *parts, class_="run", style=f"border-left-color: {colour}"))
    return _pair(*cards)


def _verdict(
    stores: Sequence[Store], revisions: Sequence[Revision], noise: Revision | None, runs: Sequence[Run]
) -> tuple[int | None, Markup]:
    """Return the first step at which the runs differ, and the section about it."""
    try:
        found = diverge(stores[0], *revisions, other=stores[1], noise=noise)
    except InvalidInputError:
        if noise is not None:
            raise
        return None, verdict.agreement("The runs have no tensor in common at any shared step.")
    if found:
        return found.step, verdict.divergence(stores, runs[0], runs[1], found)
    how = "they agree bit for bit on all that they share" if noise is None else "nothing stands out from the noise"
    return None, verdict.agreement(f"Nowhere: {how}.")


def _first_finding(run: Run) -> Markup:
    """The top of a report on one run. A non-finite value comes before any other kind of finding."""
    if not run.findings:
        return Markup()
    first = min(run.findings, key=lambda each: each.kind != "nonfinite")
    return section("What went wrong", tag("p", f"At {first}.", class_="verdict"))


def _curves(runs: Sequence[Run], axis: StepAxis) -> Markup:
    losses, norms, alarms = [], [], []
    for index, (run, colour) in enumerate(zip(runs, RUN_COLOURS, strict=False)):
        series, dashes = run.series, _DASHES[index:] + _DASHES[:index]  # so that equal runs do not hide each other
        for (key, values), dash in zip(run.losses().items(), dashes, strict=False):
            losses.append(Line(run.name if key == "loss" else f"{run.name}: {key}", colour, series.steps, values, dash))
        is_bad = (series.tensors["nonfinite"] > 0).any(axis=0)
        total, backward = np.where(is_bad, np.nan, series.tensors.total_norm()), series.backward.total_norm()
        norms.append(Line(run.name, colour, series.steps, total, dashes[0]))
        if series.backward.rows:
            norms.append(Line(f"{run.name}: in backward", colour, series.steps, backward, "longdash"))
        bad_steps = series.steps[is_bad]
        buckets = np.searchsorted(series.steps[bucket_edges(len(series.steps), MAX_ALARMS)[:-1]], bad_steps, "right")
        alarms += bad_steps[np.unique(buckets, return_index=True)[1]].tolist()
    loss = chart("loss", figures.lines(losses, axis)) if losses else note("No version has a loss in its meta.")
    sections = [section("Loss", loss), section("Gradient norm", chart("norm", figures.lines(norms, axis, alarms)))]
    if axis.divergence is not None and np.isfinite((gaps := norm_gaps(runs[0].series, runs[1].series))[1]).any():
        figure = figures.lines([Line("relative difference", figures.ALARM, *gaps)], axis)
        sections.append(section("Widest gap in a tensor's norm", chart("gap", figure)))
    return tag("div", *sections, class_="pair curves")


def _heat_maps(runs: Sequence[Run], axis: StepAxis) -> Markup:
    parts = [note("Each tensor's norm against its own median. A cell shows its steps' extreme; black is not finite.")]
    for index, run in enumerate(runs):
        parts += [tag("h3", run.name)] * (len(runs) > 1)
        if names := list(run.series.tensors.rows):
            figure = figures.heat_map(names, run.series.steps, run.heat_map_norms(), run.findings, axis)
            parts.append(chart(f"heat-{index}", figure))
        else:
            parts.append(note("This run holds no tensor."))
    return section("Tensors by step", *parts)


def _findings(runs: Sequence[Run]) -> Markup:
    parts = []
    for run in runs:
        parts += [tag("h3", run.name)] * (len(runs) > 1)
        if groups := group_findings(run.findings):
            # If there are too many rows, leave out spikes before the rarer kinds.
            shown = sorted(groups, key=lambda group: group[0].kind == "spike")[:MAX_ROWS]
            rows = map(finding_row, sorted(shown, key=lambda group: group[0].step))
            parts += [table(FINDING_HEADER, rows, "findings"), *truncation_note(len(groups), "scan")]
        else:
            parts.append(note("None: no value is non-finite, and no tensor spiked, vanished or froze."))
    return section("Findings", *parts)


def _sizes(runs: Sequence[Run]) -> Markup:
    sections = []
    for run, colour in zip(runs, RUN_COLOURS, strict=False):
        rows = table(("tensor", "", "stored", "raw", "of raw"), _size_rows(run, colour), "sizes")
        title = "Bytes by tensor" + f": {run.name}" * (len(runs) > 1)
        sections.append(section(title, rows, *truncation_note(len(run.sizes), "stats")))
    return _pair(*sections)


def _size_rows(run: Run, colour: str) -> Iterator[tuple[str, ...]]:
    ranked = sorted(run.sizes.items(), key=lambda item: (-item[1].stored, -item[1].raw))[:MAX_ROWS]
    for (attachment, name), (raw, stored) in ranked:
        bar = tag("div", class_="bar", style=f"width: {stored / (ranked[0][1].stored or 1):.1%}; background: {colour}")
        title = (name or '""') if attachment is None else tag("i", f"attachment {attachment}")
        yield title, bar, size(stored), size(raw), share(stored, raw)


def _branches(runs: Sequence[Run]) -> Markup:
    merges = ((run.span.context.database, run.series.links[at]) for run in runs for at in reversed(run.series.merges))
    graph = graph_around([(run.name, run.span.head) for run in runs], merges)
    if len(graph.lanes) == 1 and not graph.merges:
        return section("Branches", note("None: the history is linear."))
    text = "Histories that share versions with the runs above. Steps are not to scale, and dotted lines are merges."
    text += f" {counted(graph.left_out, 'more line')} did not fit." * bool(graph.left_out)
    return section("Branches", note(text), chart("dag", figures.dag(graph, [run.name for run in runs])))


def _pair(*parts: Markup) -> Markup:
    return tag("div", *parts, class_="pair")
