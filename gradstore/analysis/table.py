"""`table`: a history's steps, meta and statistics as columns."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gradstore.analysis.arguments import Names, span_of
from gradstore.analysis.series import Series, fits_int64, read_series
from gradstore.history.revisions import Revision
from gradstore.history.walk import Progress
from gradstore.runtime.text import as_text
from gradstore.store import Store
from gradstore.values.dtypes import Array

STATISTICS = ("norm", "mean", "max_abs", "zeros", "nonfinite")

Column = Array | list[Any]


def table(
    store: Store,
    revision: Revision,
    *,
    names: Names = None,
    start: int | None = None,
    stop: int | None = None,
    progress: Progress | None = None,
) -> dict[str, Column]:
    """Return a dict of columns with a row for each version with `start <= step < stop`, oldest first.

    The columns are `step`, `cid`, each key of the meta, `norm` and `nonfinite` of the selected tensors together, and
    `TENSOR/STATISTIC` for each tensor that `names` selects. Raises NotFoundError for an unknown revision or name.

        pandas.DataFrame(tl.table(store, "run", names="fc.*"))
    """
    series = read_series(span_of(store, revision, start, stop), STATISTICS, names, progress)
    columns: dict[str, Column] = {"step": series.steps, "cid": list(map(str, series.links))}
    statistics = _statistic_columns(series)
    for key, values in _meta_columns(series.metas).items():
        name = _valid_utf8("/".join(map(as_text, key)))
        while name in columns or name in statistics:
            name = f"meta/{name}"
        columns[name] = _typed_column(values)
    return columns | statistics


def _statistic_columns(series: Series) -> dict[str, Column]:
    nonfinite = np.nansum(series.tensors["nonfinite"], axis=0).astype(np.int64)
    columns: dict[str, Column] = {"norm": series.tensors.total_norm(), "nonfinite": nonfinite}
    for name, row in series.tensors.rows.items():
        for statistic in STATISTICS:
            values = series.tensors[statistic][row]
            is_integer = statistic in ("zeros", "nonfinite") and not np.isnan(values).any()
            columns[f"{_valid_utf8(name)}/{statistic}"] = values.astype(np.int64) if is_integer else values
        if name in series.backward.rows:
            columns[f"{_valid_utf8(name)}/backward_norm"] = series.backward["norm"][series.backward.rows[name]]
    return columns


def _meta_columns(metas: list[dict[Any, Any]]) -> dict[tuple[Any, ...], list[Any]]:
    columns = defaultdict[tuple[Any, ...], list[Any]](lambda: [None] * len(metas))
    for row, meta in enumerate(metas):
        for key, value in _leaves(meta, ()):
            columns[key][row] = value
    return columns


def _leaves(meta: Mapping[Any, Any], path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    for key, value in meta.items():
        if type(value) is dict:
            yield from _leaves(value, (*path, key))
        else:
            yield (*path, key), value


def _typed_column(values: list[Any]) -> Column:
    """Give a column one type, as polars requires. A missing value is NaN among numbers, and None otherwise."""
    kinds = set(map(type, values))
    present = kinds - {type(None)}
    if present == {bool}:
        return np.array(values) if kinds == present else values
    if present <= {int, float} and all(fits_int64(each) for each in values if type(each) is int):
        return np.array(values, np.int64 if kinds == {int} else np.float64)
    return [None if each is None else _valid_utf8(as_text(each)) for each in values]


def _valid_utf8(text: str) -> str:
    """Escape lone surrogates, which Arrow's UTF-8 strings cannot hold."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
