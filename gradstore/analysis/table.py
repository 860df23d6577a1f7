"""`table`: a history's steps, meta and statistics as columns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gradstore.analysis.series import Series, is_small_integer, total_norm
from gradstore.analysis.span import span_of
from gradstore.history.revisions import Revision
from gradstore.history.walk import Progress
from gradstore.ipld.link import Link
from gradstore.runtime.text import as_text
from gradstore.store import Store
from gradstore.values.dtypes import Array

STATISTICS = ("norm", "mean", "max_abs", "zeros", "nonfinite")

_BASE32 = np.frombuffer(b"abcdefghijklmnopqrstuvwxyz234567", np.uint8)

Column = Array | list[Any]


def table(
    store: Store,
    revision: Revision,
    *,
    names: str | Iterable[str] | None = None,
    start: int | None = None,
    stop: int | None = None,
    progress: Progress | None = None,
) -> dict[str, Column]:
    """A row for each version with `start <= step < stop`, oldest first, as a dict that a DataFrame takes.

    The columns are `step`, `cid`, the keys of the meta, `norm` and `nonfinite` of all tensors together, and
    `TENSOR/STATISTIC` for the tensors in `names`.
    """
    series = span_of(store, revision, start, stop).series(STATISTICS, names, progress)
    columns: dict[str, Column] = {"step": series.steps, "cid": _cid_texts(series.links)}
    statistics = statistic_columns(series)
    for key, values in _meta_columns(series.metas).items():
        name = _valid("/".join(map(as_text, key)))
        while name in columns or name in statistics:
            name = f"meta/{name}"
        columns[name] = _typed(values)
    return columns | statistics


def statistic_columns(series: Series) -> dict[str, Column]:
    nonfinite = np.nansum(series.tensors["nonfinite"], axis=0).astype(np.int64)
    columns: dict[str, Column] = {"norm": total_norm(series.tensors), "nonfinite": nonfinite}
    for name, row in series.tensors.rows.items():
        for statistic in STATISTICS:
            values = series.tensors[statistic][row]
            is_whole = statistic in ("zeros", "nonfinite") and not np.isnan(values).any()
            columns[f"{_valid(name)}/{statistic}"] = values.astype(np.int64) if is_whole else values
        if name in series.backward.rows:
            columns[f"{_valid(name)}/backward_norm"] = series.backward["norm"][series.backward.rows[name]]
    return columns


def _cid_texts(links: Sequence[Link]) -> list[str]:
    """`str` of each. Python's own base32 would take a sixth of the whole table's time."""
    bits = np.unpackbits(np.frombuffer(b"".join(link.binary for link in links), np.uint8).reshape(-1, 36), 1, count=290)
    letters = _BASE32[np.packbits(bits.reshape(-1, 58, 5), axis=2)[:, :, 0] >> 3].tobytes().decode()
    return ["b" + letters[start : start + 58] for start in range(0, len(letters), 58)]


def _meta_columns(metas: list[dict[Any, Any]]) -> dict[tuple[Any, ...], list[Any]]:
    columns: dict[tuple[Any, ...], list[Any]] = {}
    for row, meta in enumerate(metas):
        for key, value in _leaves(meta, ()):
            if key not in columns:
                columns[key] = [None] * len(metas)
            columns[key][row] = value
    return columns


def _leaves(meta: Mapping[Any, Any], path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    for key, value in meta.items():
        if type(value) is dict:
            yield from _leaves(value, (*path, key))
        else:
            yield (*path, key), value


def _typed(values: list[Any]) -> Column:
    """One type for a whole column, as polars requires: numbers, with NaN for a gap; or else with None."""
    kinds = set(map(type, values))
    present = kinds - {type(None)}
    if present == {bool}:
        return np.array(values) if kinds == present else values
    if present <= {int, float} and all(is_small_integer(each) for each in values if type(each) is int):
        return np.array(values, np.int64 if kinds == {int} else np.float64)
    return [None if each is None else _valid(as_text(each)) for each in values]


def _valid(text: str) -> str:
    """Arrow's strings are UTF-8, which has no lone surrogates."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
