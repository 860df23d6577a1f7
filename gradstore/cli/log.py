import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import click

import gradstore
from gradstore import tensorlogic
from gradstore.cli import output
from gradstore.cli.common import open_store, optional_revision, revision_or_default
from gradstore.values.dtypes import Array

ROWS_AT_ONCE = 1000


@click.command("log")
@optional_revision
@click.option("-n", "--limit", type=click.IntRange(0, 1 << 62), metavar="N", help="Only the newest N versions.")
@click.option("--csv", "as_csv", is_flag=True, help="Print steps, meta and statistics as CSV, oldest first.")
@output.json_option
def command(revision: str | None, limit: int | None, as_csv: bool, as_json: bool) -> None:
    """List a version and its first parents, newest first."""
    if as_csv and as_json:
        raise click.UsageError("choose one of --csv and --json")
    store = open_store()
    head = next(store.log(revision_or_default(store, revision)))
    versions = islice(store.log(head), limit)
    if not as_csv and not as_json:
        rows = ((each.step, str(each), _remarks(each) + output.meta_text(each.meta)) for each in versions)
        output.print_lines(*output.table_lines(("step", "cid", "meta"), rows, left=(1, 2)))
        return
    first_omitted = None if limit is None else next(islice(store.log(head), limit, None), None)
    start = first_omitted.step + 1 if first_omitted else 0
    with output.progress_bar("Reading") as progress:
        columns = tensorlogic.table(store, head, start=start, progress=progress)
    names = list(columns)
    if as_csv:
        output.print_csv(names, _rows(list(columns.values())))
    else:
        names = names[names.index("norm") :]  # the statistics come after the meta
        output.print_json_list(
            output.version_fields(version) | {"statistics": dict(zip(names, row, strict=True))}
            for version, row in zip(versions, _rows([columns[name][::-1] for name in names]), strict=True)
        )


def _remarks(version: gradstore.Version) -> str:
    kept = "(expired) " if version.expired else "(taped) " * version.taped
    return kept + "(partial history: earlier versions are left out) " * version.boundary


def _rows(columns: list[Array | list[Any]]) -> Iterator[tuple[Any, ...]]:
    """Transpose columns into rows of Python values, with None for NaN. Batches keep the memory small."""
    for start in range(0, len(columns[0]), ROWS_AT_ONCE):
        yield from zip(*(_values(column[start : start + ROWS_AT_ONCE]) for column in columns), strict=True)


def _values(column: Array | list[Any]) -> Iterable[Any]:
    return column if isinstance(column, list) else [None if math.isnan(each) else each for each in column.tolist()]
