"""What the page says of each run, and of a pair."""

from dataclasses import dataclass
from itertools import islice

import numpy as np

from gradstore.analysis.scan import FIELDS, findings_of
from gradstore.analysis.series import Series, read_series
from gradstore.analysis.span import Span
from gradstore.history.walk import Progress
from gradstore.report.sizes import Owner, Size, Sizes
from gradstore.tensorlogic import Finding
from gradstore.values.dtypes import Array

MAX_LOSSES = 3


@dataclass(slots=True)
class Run:
    name: str
    span: Span
    series: Series
    findings: list[Finding]
    sizes: dict[Owner, Size]

    def losses(self) -> dict[str, Array]:
        """The numbers in the meta whose key has "loss" in it, `loss` itself first."""
        keys = dict.fromkeys(key for meta in self.series.metas for key in meta)
        named = [key for key in keys if isinstance(key, str) and "loss" in key.lower() and "scale" not in key.lower()]
        columns = ((key, self.series.numbers(key)) for key in sorted(named, key="loss".__ne__))
        return dict(islice(((key, values) for key, values in columns if np.isfinite(values).any()), MAX_LOSSES))

    def marked_norms(self) -> Array:
        """Each tensor's norms, from the backward pass where it was measured; infinite where it is not finite."""
        tensors, backward = self.series.tensors, self.series.backward
        norms = tensors["norm"].copy()
        for name, row in backward.rows.items():
            if name in tensors.rows:
                np.copyto(norms[tensors.rows[name]], measured := backward["norm"][row], where=~np.isnan(measured))
        norms[tensors["nonfinite"] > 0] = np.inf
        return norms


def read_run(span: Span, progress: Progress | None) -> Run:
    sizes = Sizes()
    series = read_series(span.head, span.height, FIELDS, None, progress, sizes.add)
    name = f"...{span.where[-8:]}" if span.where == str(span.head.link) else span.where
    return Run(name, span, series, findings_of(series), sizes.totals())


def norm_gaps(a: Series, b: Series) -> tuple[Array, Array]:
    """At each step that both have, the largest relative difference between the norms of a tensor."""
    steps, ours, theirs = np.intersect1d(a.steps, b.steps, return_indices=True)
    gaps = np.full(len(steps), np.nan)
    with np.errstate(all="ignore"):
        for name in a.tensors.rows.keys() & b.tensors.rows.keys():
            x, y = a.tensors["norm"][a.tensors.rows[name], ours], b.tensors["norm"][b.tensors.rows[name], theirs]
            np.fmax(gaps, abs(x - y) / np.maximum(x, y), out=gaps)
    return steps, np.where(gaps > 0, gaps, np.nan)
