import math
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import click

import gradstore
from gradstore import tensorlogic
from gradstore.cli.common import given_or_only, json_option, open_store, optional_revision, progress_bar
from gradstore.cli.output import meta_text, print_csv, print_json_list, table, version_fields
from gradstore.values.dtypes import Array

ROWS_AT_ONCE = 1000

Column = Array | list[Any]


@click.command("log")
@optional_revision
@click.option("-n", "--limit", type=click.IntRange(0, 1 << 62), metavar="N", help="Only the newest N versions.")
@click.option("--csv", "as_csv", is_flag=True, help="Print steps, meta and statistics as CSV, oldest first.")
@json_option
def command(revision: str | None, limit: int | None, as_csv: bool, as_json: bool) -> None:
    """List a version and its first parents, newest first."""
    if as_csv and as_json:
        raise click.UsageError("choose one of --csv and --json")
    store = open_store()
    head = next(store.log(given_or_only(store, revision)))
    versions = islice(store.log(head), limit)
    if as_csv:
        columns = _newest(store, head, limit)
        print_csv(list(columns), _rows(columns, 1))
    elif as_json:
        columns = _newest(store, head, limit)
        names = list(columns)
        first = names.index("norm")  # the statistics follow the meta
        print_json_list(
            version_fields(version) | {"statistics": dict(zip(names[first:], row[first:], strict=True))}
            for version, row in zip(versions, _rows(columns, -1), strict=True)
        )
    else:
        rows = ((each.step, str(each), _remarks(each) + meta_text(each.meta)) for each in versions)
        table(("step", "cid", "meta"), rows, left=(1, 2))


def _remarks(version: gradstore.Version) -> str:
    return "(expired) " * version.expired + "(partial history: what came before is left out) " * version.boundary


def _newest(store: gradstore.Store, head: gradstore.Version, limit: int | None) -> dict[str, Column]:
    beyond = None if limit is None else next(islice(store.log(head), limit, None), None)
    start = beyond.step + 1 if beyond else None
    with progress_bar("Reading") as progress:
        return tensorlogic.table(store, head, start=start, progress=progress)


def _rows(columns: Mapping[str, Column], direction: int) -> Iterator[tuple[Any, ...]]:
    """Of Python's own values, with None for NaN."""
    ordered = [column[::direction] for column in columns.values()]
    for start in range(0, len(ordered[0]), ROWS_AT_ONCE):
        yield from zip(*(_values(column[start : start + ROWS_AT_ONCE]) for column in ordered), strict=True)


def _values(column: Column) -> list[Any]:
    return column if isinstance(column, list) else [None if math.isnan(each) else each for each in column.tolist()]
