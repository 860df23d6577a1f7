"""Gather what the page shows, and write it."""

import os
from pathlib import Path

from gradstore import tensorlogic
from gradstore.analysis.span import span_of
from gradstore.errors import InvalidInputError
from gradstore.history.revisions import Revision
from gradstore.history.walk import Progress, check_progress
from gradstore.report import sections
from gradstore.report.figures import StepAxis
from gradstore.report.page import Markup, document
from gradstore.report.runs import Run, read_run
from gradstore.runtime.disk import replacing
from gradstore.runtime.forks import no_fork
from gradstore.store import Store


def write(
    store: Store,
    a: Revision,
    b: Revision | None = None,
    *,
    path: str | os.PathLike[str],
    other: Store | None = None,
    progress: Progress | None = None,
) -> None:
    """Write the page, whole or not at all: about run `a`, or about it and run `b`, which may be in `other`."""
    check_progress(progress)
    target = Path(os.path.expanduser(path))
    if target.suffix.lower() not in (".html", ".htm"):
        raise InvalidInputError(f"a report is a web page; end {str(path)!r} in .html")
    if not os.path.isdir(target.parent) or os.path.isdir(target):
        raise InvalidInputError(f"cannot write {path}: it is a folder, or its folder does not exist")
    if other is not None and b is None:
        raise InvalidInputError("another store is for a second run; name that run too")
    other = store if other is None else other
    with no_fork():
        spans = [span_of(store, a)] + ([] if b is None else [span_of(other, b)])
        runs = [read_run(span, progress) for span in spans]
        if len(runs) == 2 and runs[0].name == runs[1].name:
            runs[1].name += " (second)"
        parted, parting = _parting(store, other, *runs) if len(runs) == 2 else (None, Markup())
        axis = StepAxis(min(int(run.series.steps[0]) for run in runs), max(span.head.step for span in spans), parted)
        title = " and ".join(run.name for run in runs)
        page = document(
            f"{title} - gradstore",
            sections.header(title, runs),
            parting,
            sections.curves(runs, axis),
            sections.heat_maps(runs, axis),
            sections.findings(runs),
            sections.sizes(runs),
            sections.branches(runs),
        )
    with replacing(os.path.expanduser(path)) as partial:
        partial.write_text(page, "utf-8")


def _parting(store: Store, other: Store, a: Run, b: Run) -> tuple[int | None, Markup]:
    heads = str(a.span.head.link), str(b.span.head.link)
    try:
        found = tensorlogic.diverge(store, *heads, other=other)
    except InvalidInputError:
        return None, sections.parting("They have no tensor in common at any step that both have.", [])
    if not found:
        return None, sections.parting("Nowhere: they agree, bit for bit, on all that both have.", [])
    differences = tensorlogic.diff(store, *(f"{head}@{found.step}" for head in heads), other=other)
    return found.step, sections.parting(found, [each for each in differences if each.name in found.tensors])
