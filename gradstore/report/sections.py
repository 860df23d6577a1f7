"""The parts of the page."""

from collections.abc import Iterator, Sequence

import numpy as np

from gradstore.analysis.scan import group_findings
from gradstore.analysis.series import total_norm
from gradstore.report import figures
from gradstore.report.downsampling import edges_of
from gradstore.report.figures import RUN_COLOURS, Line, StepAxis
from gradstore.report.graph import graph_around
from gradstore.report.page import Markup, chart, note, table, tag
from gradstore.report.runs import Run, norm_gaps
from gradstore.report.tables import DIFFERENCE_HEADER, FINDING_HEADER, difference_row, finding_row
from gradstore.runtime.text import counted, share, size
from gradstore.tensorlogic import Difference, Divergence

MAX_ROWS = 500
MAX_ALARMS = 400

_DASHES = ("solid", "dot", "dash")


def _section(title: str, *parts: str) -> Markup:
    return tag("section", tag("h2", title), *parts)


def _pair(*parts: Markup) -> Markup:
    return tag("div", *parts, class_="pair")


def _rest(count: int, verb: str) -> list[Markup]:
    return [note(f"{count - MAX_ROWS:,} more rows are left out; gradstore {verb} lists all.")] * (count > MAX_ROWS)


def header(title: str, runs: Sequence[Run]) -> Markup:
    cards = []
    for run, colour in zip(runs, RUN_COLOURS, strict=False):
        steps, stored = run.series.steps, sum(each.stored for each in run.sizes.values())
        facts = (
            f"steps {steps[0]:,} to {steps[-1]:,}",
            counted(len(run.series.tensors.rows), "tensor"),
            f"{size(stored)} of payload",
            counted(len(run.findings), "finding"),
        )
        parts = tag("h2", run.name), tag("p", " \u00b7 ".join(facts)), note(str(run.span.head.link))
        cards.append(tag("div", *parts, class_="run", style=f"border-left-color: {colour}"))
    return tag("header", tag("h1", title), _pair(*cards))


def parting(found: Divergence | str, differences: Sequence[Difference]) -> Markup:
    """`found` is a string if there is no divergence to show, and says why."""
    if isinstance(found, str):
        return _section("Where they part", tag("p", found, class_="verdict fine"))
    parts = [tag("p", f"At {found.message}.", class_="verdict")]
    if differences:
        parts.append(table(DIFFERENCE_HEADER, map(difference_row, differences[:MAX_ROWS]), "differences"))
    if any(each.kind == "changed" and each.differing is None for each in differences):
        parts.append(note("A difference is measured only between tensors of which both runs keep the payload."))
    return _section("Where they part", *parts, *_rest(len(differences), "diff"))


def curves(runs: Sequence[Run], axis: StepAxis) -> Markup:
    losses, norms, alarms = [], [], []
    for place, (run, colour) in enumerate(zip(runs, RUN_COLOURS, strict=False)):
        series, dashes = run.series, _DASHES[place:] + _DASHES[:place]  # or equal runs would hide each other
        for (key, values), dash in zip(run.losses().items(), dashes, strict=False):
            losses.append(Line(run.name if key == "loss" else f"{run.name}: {key}", colour, series.steps, values, dash))
        is_bad = (series.tensors["nonfinite"] > 0).any(axis=0)
        norms.append(
            Line(run.name, colour, series.steps, np.where(is_bad, np.nan, total_norm(series.tensors)), dashes[0])
        )
        if series.backward.rows:
            norms.append(
                Line(f"{run.name}: in backward", colour, series.steps, total_norm(series.backward), "longdash")
            )
        bad_steps = series.steps[is_bad]
        buckets = np.searchsorted(series.steps[edges_of(len(series.steps), MAX_ALARMS)[:-1]], bad_steps, "right")
        alarms += bad_steps[np.unique(buckets, return_index=True)[1]].tolist()
    loss = chart("loss", figures.lines(losses, axis)) if losses else note("No version has a loss in its meta.")
    sections = [_section("Loss", loss), _section("Gradient norm", chart("norm", figures.lines(norms, axis, alarms)))]
    if axis.parting is not None and np.isfinite((gaps := norm_gaps(runs[0].series, runs[1].series))[1]).any():
        figure = figures.lines([Line("relative difference", figures.ALARM, *gaps)], axis, log=True)
        sections.append(_section("Widest gap in a tensor's norm", chart("gap", figure)))
    return tag("div", *sections, class_="pair curves")


def heat_maps(runs: Sequence[Run], axis: StepAxis) -> Markup:
    parts = [note("Each tensor's norm against its own median. A cell shows its steps' extreme; black is not finite.")]
    for place, run in enumerate(runs):
        parts += [tag("h3", run.name)] * (len(runs) > 1)
        if names := list(run.series.tensors.rows):
            figure = figures.heat_map(names, run.series.steps, run.marked_norms(), run.findings, axis)
            parts.append(chart(f"heat-{place}", figure))
        else:
            parts.append(note("It holds no tensor."))
    return _section("Tensors by step", *parts)


def findings(runs: Sequence[Run]) -> Markup:
    parts = []
    for run in runs:
        parts += [tag("h3", run.name)] * (len(runs) > 1)
        if groups := group_findings(run.findings):
            shown = sorted(groups, key=lambda group: group[0].kind == "spike")[:MAX_ROWS]  # the rarer kinds stay
            rows = map(finding_row, sorted(shown, key=lambda group: group[0].step))
            parts += [table(FINDING_HEADER, rows, "findings"), *_rest(len(groups), "scan")]
        else:
            parts.append(note("None: no value is non-finite, and no tensor spiked, vanished or froze."))
    return _section("Findings", *parts)


def sizes(runs: Sequence[Run]) -> Markup:
    sections = []
    for run, colour in zip(runs, RUN_COLOURS, strict=False):
        rows = table(("tensor", "", "stored", "raw", "of raw"), _size_rows(run, colour), "sizes")
        title = "Bytes by tensor" + f": {run.name}" * (len(runs) > 1)
        sections.append(_section(title, rows, *_rest(len(run.sizes), "stats")))
    return _pair(*sections)


def _size_rows(run: Run, colour: str) -> Iterator[tuple[str, ...]]:
    ranked = sorted(run.sizes.items(), key=lambda item: (-item[1].stored, -item[1].raw))[:MAX_ROWS]
    for (attachment, name), (raw, stored) in ranked:
        bar = tag("div", class_="bar", style=f"width: {stored / (ranked[0][1].stored or 1):.1%}; background: {colour}")
        title = (name or '""') if attachment is None else tag("i", f"attachment {attachment}")
        yield title, bar, size(stored), size(raw), share(stored, raw)


def branches(runs: Sequence[Run]) -> Markup:
    merges = ((run.span.context.database, run.series.links[at]) for run in runs for at in reversed(run.series.merges))
    graph = graph_around([(run.name, run.span.head) for run in runs], merges)
    if len(graph.lanes) == 1 and not graph.merges:
        return _section("Branches", note("None: the history is one line."))
    text = (
        "Lines that share stored versions with these. Steps are not to scale; dotted lines lead from further parents."
    )
    text += f" {counted(graph.left_out, 'more line')} found no room." * bool(graph.left_out)
    return _section("Branches", note(text), chart("dag", figures.dag(graph, [run.name for run in runs])))
