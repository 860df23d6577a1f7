"""The report's charts, as the JSON that plotly.js draws.

A long run is downsampled by keeping the extremes of each bucket of steps, never by averaging, so no spike is lost.
"""

import html
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradstore.analysis.scan import group_findings
from gradstore.report.graph import Graph
from gradstore.runtime.text import listed, printable, shortened
from gradstore.tensorlogic import Finding
from gradstore.values.dtypes import Array

Figure = dict[str, Any]

RUN_COLOURS = ("#2563eb", "#ea580c")
ALARM, INK, MUTED, GRID = "#be123c", "#1e293b", "#64748b", "#e8edf3"

LINE_BUCKETS = 1000
HEAT_COLUMNS = 400  # so that each column is at least two pixels wide, and the browser drops none
HEAT_ROWS = 300
HEAT_RANGE = 2  # the colour scale spans this many powers of ten above and below the median
NOTABLE_RISE = 0.5  # in powers of ten
LEAST_GAP = -8  # in powers of ten
MAX_MARKERS, MARKERS_A_FAULT = 2000, 3
MAX_LABEL = 60

_COLOUR_BAR: Figure = {"thickness": 10, "outlinewidth": 0, "lenmode": "pixels", "len": 130, "y": 1, "yanchor": "top"}
_SYMBOLS = {"nonfinite": "x", "spike": "triangle-up", "vanished": "triangle-down", "frozen": "square"}


class Line(NamedTuple):
    name: str
    colour: str
    steps: Array
    values: Array
    dash: str = "solid"


class StepAxis(NamedTuple):
    """The x axis that all charts over steps share."""

    first: int
    last: int
    divergence: int | None


def label(text: str, most: int = 200) -> str:
    """Shorten and escape a user's text. Plotly interprets HTML tags and entities in every string that it shows."""
    return html.escape(shortened(printable(text), most), quote=False) or '""'


def lines(drawn: Sequence[Line], axis: StepAxis, alarms: Sequence[int] = ()) -> Figure:
    """A line chart, with a cross at each step in `alarms`. The scale is log if the values span over 100x."""
    data: list[Figure] = []
    least, most = math.inf, -math.inf
    for line in drawn:
        indices = _line_indices(line.values, LINE_BUCKETS)
        shown = line.values[indices]
        least, most = min(least, shown.min(initial=math.inf)), max(most, shown.max(initial=-math.inf))
        data.append(
            {
                "name": label(line.name, MAX_LABEL),
                "x": line.steps[indices].tolist(),
                "y": [float(f"{value:.6g}") for value in shown],
                "mode": "lines+markers" if len(indices) < 30 else "lines",
                "line": {"color": line.colour, "width": 1.5, "dash": line.dash},
                "marker": {"size": 4},
            }
        )
    if len(alarms):
        marker = {"symbol": "x", "color": ALARM, "size": 8}
        data.append({"name": "non-finite", "x": list(alarms), "y": [0.97] * len(alarms), "yaxis": "y2"})
        data[-1] |= {"mode": "markers", "marker": marker, "hoverinfo": "x+name"}
    is_log = least > 0 and most / 100 > least
    layout = _layout(280, axis, hovermode="x unified", showlegend=len(data) > 1)
    layout["yaxis"] |= {"type": "log" if is_log else "linear", "exponentformat": "e", "minorloglabels": "complete"}
    layout["yaxis"] |= {"dtick": "D2"} if is_log and most / 300 < least else {}  # at 1, 2 and 5, not at every digit
    layout["yaxis2"] = {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True}
    return {"data": data, "layout": layout}


def heat_map(names: Sequence[str], steps: Array, norms: Array, findings: Sequence[Finding], axis: StepAxis) -> Figure:
    """Show each tensor's norm relative to its own median. `norms` is infinite where a tensor is not finite."""
    edges, bands = bucket_edges(len(steps), HEAT_COLUMNS), bucket_edges(len(names), HEAT_ROWS)
    levels = np.array([_log_ratios_to_median(row) for row in norms], np.float32)
    columns = _extreme_columns(levels, edges)
    levels = np.take_along_axis(levels, columns, axis=1)
    rows = _extreme_columns(levels.T, bands).T  # where tensors share a row, the tensor to show in each cell
    levels, columns = np.take_along_axis(levels, rows, axis=0), np.take_along_axis(columns, rows, axis=0)
    groups = [names[start : bands[band + 1]] for band, start in enumerate(bands[:-1])]
    labels = _distinct([label(group[0]) + f" +{len(group) - 1}" * (len(group) > 1) for group in groups])
    ticks = range(-HEAT_RANGE, HEAT_RANGE + 1)
    heat: Figure = {
        "type": "heatmap",
        "x": (np.append(steps, steps[-1] + 1)[edges] - 0.5).tolist(),
        "y": labels,
        "z": [
            [None if math.isnan(level) else round(level, 2) for level in row] for row in levels.clip(-99, 99).tolist()
        ],
        "customdata": steps[columns].tolist(),
        "hovertemplate": "%{y}<br>step %{customdata}<br>10<sup>%{z}</sup> times its median<extra></extra>",
        "hoverongaps": False,
        "zmin": -HEAT_RANGE,
        "zmax": HEAT_RANGE,
        "colorscale": [[0, "#1e3a8a"], [0.3, "#7fb2f0"], [0.5, "#f5f5f4"], [0.7, "#fb923c"], [1, "#881337"]],
        "colorbar": {"tickvals": list(ticks), "ticktext": [f"{10**tick:g}\u00d7" for tick in ticks]},
        "ygap": 1 if len(labels) <= 60 else 0,
    }
    heat["colorbar"] |= _COLOUR_BAR
    row_of = {name: text for group, text in zip(groups, labels, strict=True) for name in group}
    height = min(max(22 * len(labels), 130), max(600, 4 * len(labels)))
    layout, every = _layout(height + 100, axis), math.ceil(13 * len(labels) / height)
    layout["yaxis"] |= {"type": "category", "categoryarray": labels, "range": [len(labels) - 0.5, -0.5]}
    ticks_at = _labelled_rows(groups, findings, every)
    layout["yaxis"] |= {"tickvals": [labels[row] for row in ticks_at], "ticktext": list(ticks_at.values())}
    layout["yaxis"]["showgrid"] = layout["xaxis"]["showgrid"] = False
    return {
        "data": [heat, *_nonfinite_layer(heat, levels), *_markers(findings, row_of)],
        "layout": layout | {"showlegend": bool(findings)},
    }


def _labelled_rows(groups: Sequence[Sequence[str]], findings: Sequence[Finding], every: int) -> dict[int, str]:
    """Labels for rows that are at least `every` apart. The likeliest cause of each finding gets one first."""
    row_of = {name: row for row, group in enumerate(groups) for name in group}
    culprits = [group[0].tensor for group in group_findings(findings) if group[0].tensor in row_of]
    chosen: dict[int, str] = {}
    for name in (*culprits, *(group[0] for group in groups)):
        if not any(row in chosen for row in range(row_of[name] - every + 1, row_of[name] + every)):
            chosen[row_of[name]] = label(name, MAX_LABEL)
    return dict(sorted(chosen.items()))


def difference_map(groups: Sequence[Sequence[str]], steps: Array, gaps: Array, first_step: int) -> Figure:
    """One row for each group of tensors. `gaps` has their relative differences, and NaN where they are equal."""
    labels = _distinct(
        [label(group[0], MAX_LABEL) + f" and {len(group) - 1:,} more" * (len(group) > 1) for group in groups]
    )
    levels, ticks = np.log10(gaps.clip(10.0**LEAST_GAP, None)).round(2).tolist(), range(LEAST_GAP, 1, 2)
    heat: Figure = {
        "type": "heatmap",
        "x": (np.append(steps, steps[-1] + 1) - 0.5).tolist(),
        "y": labels,
        "z": [[None if math.isnan(level) else level for level in row] for row in levels],
        "text": [[f"{gap:.2g}" for gap in row] for row in gaps.tolist()],
        "customdata": [steps.tolist()] * len(labels),
        "hovertemplate": "%{y}<br>step %{customdata}<br>differs by at least %{text} of its norm<extra></extra>",
        "hoverongaps": False,
        "zmin": LEAST_GAP,
        "zmax": 0,
        "colorscale": [[0, "#fef3c7"], [0.5, "#fdba74"], [0.8, "#ea580c"], [1, "#4c0519"]],
        "colorbar": _COLOUR_BAR
        | {"tickvals": list(ticks), "ticktext": [f"1e{tick}" if tick else "1" for tick in ticks]},
        "ygap": 1,
    }
    layout = _layout(17 * len(labels) + 110, StepAxis(int(steps[0]), int(steps[-1]), None), showlegend=False)
    frame = {"type": "rect", "x0": first_step - 0.5, "x1": first_step + 0.5, "yref": "paper", "y0": 0, "y1": 1}
    layout["shapes"] = [frame | {"line": {"color": INK, "width": 1}}]
    layout["yaxis"] |= {"type": "category", "categoryarray": labels, "range": [len(labels) - 0.5, -0.5], "dtick": 1}
    layout["yaxis"]["showgrid"] = layout["xaxis"]["showgrid"] = False
    return {"data": [heat], "layout": layout}


def _log_ratios_to_median(norms: Array) -> Array:
    usable = norms[np.isfinite(norms) & (norms > 0)]
    with np.errstate(all="ignore"):
        return np.asarray(np.log10(norms) - (np.median(np.log10(usable)) if len(usable) else 0))


def _nonfinite_layer(heat: Figure, levels: Array) -> list[Figure]:
    """A black layer over the cells that are not finite."""
    if not (is_bad := np.isposinf(levels)).any():
        return []
    cells = [[1 if each else None for each in row] for row in is_bad.tolist()]
    style = {"colorscale": [[0, "black"], [1, "black"]], "showscale": False, "zmin": 0, "zmax": 1}
    shared = {key: heat[key] for key in ("type", "x", "y", "customdata", "hoverongaps", "ygap")}
    return [shared | style | {"z": cells, "hovertemplate": "%{y}<br>step %{customdata}<br>not finite<extra></extra>"}]


def _distinct(labels: list[str]) -> list[str]:
    """Number the labels if any repeats, because Plotly merges rows that have the same label."""
    return labels if len(set(labels)) == len(labels) else [f"{row}: {text}" for row, text in enumerate(labels, 1)]


def _markers(findings: Sequence[Finding], row_of: dict[str, str]) -> list[Figure]:
    """A fault that shows in many tensors is marked only in the likeliest few."""
    traces, causes = [], [each for group in group_findings(findings) for each in group[:MARKERS_A_FAULT]]
    for kind, symbol in _SYMBOLS.items():
        if chosen := [each for each in causes if each.kind == kind and each.tensor in row_of][:MAX_MARKERS]:
            traces.append(
                {
                    "name": kind,
                    "x": [each.step for each in chosen],
                    "y": [row_of[each.tensor] for each in chosen],
                    "text": [label(each.message) for each in chosen],
                    "hovertemplate": "%{y}<br>step %{x}: %{text}<extra></extra>",
                    "mode": "markers",
                    "marker": {"symbol": symbol, "size": 9, "color": "white", "line": {"color": INK, "width": 1}},
                }
            )
    return traces


def dag(graph: Graph, runs: Sequence[str]) -> Figure:
    """Draw branches and merges. Only steps with an event get an x position, so a long run's short branch is visible."""
    stops = [(row, node.step) for row, lane in enumerate(graph.lanes) for node in (lane.first, lane.tip)]
    forks = [
        ((lane.fork[0], lane.fork[1].step), (row, lane.first.step)) for row, lane in enumerate(graph.lanes) if lane.fork
    ]
    stops = sorted({*stops, *graph.labels, *(end for edge in (*forks, *graph.merges) for end in edge)})
    steps = sorted({step for _, step in stops})
    x = {step: index for index, step in enumerate(steps)}
    colours = [MUTED] * len(graph.lanes)
    for name, colour in reversed(list(zip(runs, RUN_COLOURS, strict=False))):
        colours[next(row for (row, _), names in graph.labels.items() if name in names)] = colour

    def edge(start: tuple[int, int], end: tuple[int, int], **style: Any) -> Figure:
        points = {"x": [x[start[1]], x[end[1]]], "y": [start[0], end[0]]}
        return points | {"mode": "lines", "line": style, "hoverinfo": "skip"}

    data = [edge(start, end, color=MUTED, width=1.2, dash="dot") for start, end in graph.merges]
    data += [edge(start, end, color=colours[end[0]], width=2) for start, end in forks]
    for row, lane in enumerate(graph.lanes):
        data.append(edge((row, lane.first.step), (row, lane.tip.step), color=colours[row], width=2))
    data.append(
        {
            "x": [x[step] for _, step in stops],
            "y": [row for row, _ in stops],
            "text": [label(listed(graph.labels[stop]), 60) if stop in graph.labels else "" for stop in stops],
            "customdata": [step for _, step in stops],
            "hovertemplate": "step %{customdata}<extra></extra>",
            "mode": "markers+text",
            "textposition": "top center",
            "cliponaxis": False,
            "marker": {"size": 9, "color": [colours[row] for row, _ in stops]},
        }
    )
    layout = _layout(90 + 34 * len(graph.lanes), None, showlegend=False)
    layout["xaxis"] |= {"tickvals": list(x.values()), "ticktext": list(map(str, steps)), "range": [-0.4, len(x) - 0.6]}
    layout["yaxis"] |= {"visible": False, "range": [len(graph.lanes) - 0.5, -0.8], "fixedrange": True}
    return {"data": data, "layout": layout}


def _layout(height: int, steps: StepAxis | None, **more: Any) -> Figure:
    axis = {"gridcolor": GRID, "zeroline": False, "automargin": True}
    layout: Figure = {
        "height": height,
        "margin": {"l": 10, "r": 10, "t": 28, "b": 10},
        "font": {"family": "system-ui, sans-serif", "size": 11, "color": INK},
        "legend": {
            "orientation": "h",
            "x": 0,
            "y": 0,
            "yref": "container",
            "yanchor": "bottom",
        },  # the toolbar is on top
        "xaxis": axis | {"title": {"text": "step", "standoff": 4}, "exponentformat": "none"},
        "yaxis": dict(axis),
    }
    if steps:
        layout["xaxis"]["range"] = [steps.first - 0.5, steps.last + 0.5]
        layout["xaxis"] |= {"dtick": 1} if steps.last - steps.first < 6 else {}
    if steps and steps.divergence is not None:
        rule = {"type": "line", "x0": steps.divergence, "x1": steps.divergence, "yref": "paper", "y0": 0, "y1": 1}
        layout["shapes"] = [rule | {"line": {"color": ALARM, "width": 1.5, "dash": "dash"}}]
    return layout | more


def bucket_edges(length: int, most: int) -> Array:
    """Split `length` items into at most `most` buckets of nearly equal size, and return their bounds."""
    return np.linspace(0, length, min(length, most) + 1).round().astype(np.intp)


def _line_indices(values: Array, buckets: int) -> Array:
    """The indices to draw: both ends, and each bucket's smallest and largest finite value."""
    finite = np.flatnonzero(np.isfinite(values))
    if len(finite) <= 2 * buckets:
        return finite
    parts = np.split(finite, bucket_edges(len(finite), buckets)[1:-1])
    extremes = [part[pick(values[part])] for part in parts for pick in (np.argmin, np.argmax)]
    return np.unique([finite[0], *extremes, finite[-1]])


def _extreme_columns(levels: Array, edges: Array) -> Array:
    """For each row and bucket of columns, the column to show: the peak or, if the peak is not notable, a deeper dip."""
    indices = np.empty((len(levels), len(edges) - 1), np.intp)
    for bucket, start in enumerate(edges[:-1]):
        part = levels[:, start : edges[bucket + 1]]
        high, low = np.where(np.isnan(part), -np.inf, part), np.where(np.isnan(part), np.inf, part)
        peak, dip = high.max(axis=1), low.min(axis=1)
        is_dip = (peak < NOTABLE_RISE) & (-dip > np.maximum(peak, NOTABLE_RISE))
        indices[:, bucket] = start + np.where(is_dip, low.argmin(axis=1), high.argmax(axis=1))
    return indices
