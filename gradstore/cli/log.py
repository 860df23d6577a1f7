import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import click

import gradstore
from gradstore import tensorlogic
from gradstore.cli import output
from gradstore.cli.common import open_store, optional_revision, revision_or_default
from gradstore.cli.steps import LogColumns
from gradstore.history.version import node_of
from gradstore.retention.restorable import kept_as
from gradstore.values.dtypes import Array

ROWS_AT_ONCE = 1000
FOLLOWED_AT_FIRST = 10
SEARCHED_FOR_LOSS = 100  # of the newest versions; a trainer may log its loss only every 50 steps


@click.command("log")
@optional_revision
@click.option("-n", "--limit", type=click.IntRange(0, 1 << 62), metavar="N", help="Only the newest N versions.")
@click.option("-f", "--follow", is_flag=True, help="Print the newest 10 steps, and then each new one, until Ctrl-C.")
@click.option("--csv", "as_csv", is_flag=True, help="Print steps, meta and statistics as CSV, oldest first.")
@output.json_option
def command(revision: str | None, limit: int | None, follow: bool, as_csv: bool, as_json: bool) -> None:
    """List a run's steps, newest first: loss, gradient norm and how each is kept."""
    if as_csv and as_json:
        raise click.UsageError("choose one of --csv and --json")
    if as_csv and follow:
        raise click.UsageError("--follow cannot print CSV, since later steps may add columns; use --json")
    store = open_store()
    head = next(store.log(revision := revision_or_default(store, revision)))
    if follow:
        return _follow(store, revision, FOLLOWED_AT_FIRST if limit is None else limit, as_json)
    versions = islice(store.log(head), limit)
    if not as_csv and not as_json:
        return output.print_stream(_table(store, head, versions, len(str(head.step))))
    first_omitted = None if limit is None else next(islice(store.log(head), limit, None), None)
    start = first_omitted.step + 1 if first_omitted else 0
    with output.progress_bar("Reading") as progress:
        columns = tensorlogic.table(store, head, start=start, progress=progress)
    names = list(columns)
    if as_csv:
        return output.print_csv(names, _rows(list(columns.values())))
    names = names[names.index("norm") :]  # the statistics come after the meta
    return output.print_json_list(
        _fields(version) | {"statistics": dict(zip(names, row, strict=True))}
        for version, row in zip(versions, _rows([columns[name][::-1] for name in names]), strict=True)
    )


def _follow(store: gradstore.Store, ref: str, last: int, as_json: bool) -> None:
    versions, head = store.follow(ref, last=last), next(store.log(ref))
    objects = (_fields(version) | {"statistics": _statistics(store, version)} for version in versions)
    step_width = max(len(str(head.step)) + 1, 7)  # room to grow
    with suppress(KeyboardInterrupt):
        output.print_stream(map(output.json_line, objects) if as_json else _table(store, head, versions, step_width))


def _table(
    store: gradstore.Store, head: gradstore.Version, versions: Iterable[gradstore.Version], step_width: int
) -> Iterator[str]:
    newest: list[gradstore.Version] = []
    with suppress(gradstore.CorruptError):  # the rows before the damage can still be printed
        newest.extend(islice(store.log(head), SEARCHED_FOR_LOSS))
    columns = LogColumns(newest, step_width)
    return chain([columns.header()], map(columns.row, versions))


def _fields(version: gradstore.Version) -> dict[str, Any]:
    return output.version_fields(version) | {"kept": kept_as(node_of(version))}


def _statistics(store: gradstore.Store, version: gradstore.Version) -> dict[str, Any]:
    columns = tensorlogic.table(store, version, start=version.step)
    names = list(columns)
    return {name: next(iter(_values(columns[name]))) for name in names[names.index("norm") :]}


def _rows(columns: list[Array | list[Any]]) -> Iterator[tuple[Any, ...]]:
    """Transpose columns into rows of Python values, with None for NaN. Batches keep the memory small."""
    for start in range(0, len(columns[0]), ROWS_AT_ONCE):
        yield from zip(*(_values(column[start : start + ROWS_AT_ONCE]) for column in columns), strict=True)


def _values(column: Array | list[Any]) -> Iterable[Any]:
    return column if isinstance(column, list) else [None if math.isnan(each) else each for each in column.tolist()]
