"""Print results as text, JSON or CSV, and show progress.

Names and meta come from whoever wrote the store, so every printer escapes control characters.
"""

import csv
import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from itertools import chain
from typing import Any, TextIO

import click
from multiformats import CID

import gradstore
from gradstore.runtime.text import counted, printable, size

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Show a bar on stderr, if that is a terminal. The bar pulses until the yielded `progress` callback is called."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    # On a terminal, results are printed above the bar. In a pipe, they must stay on stdout.
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()) as progress:
        task = progress.add_task(title, total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total or None)


@contextmanager
def _stdout() -> Iterator[TextIO]:
    """If the reader has closed the pipe, as `| head` does, the verb continues and its output is discarded."""
    try:
        yield sys.stdout
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def print_lines(*lines: str) -> None:
    with _stdout() as stream:
        stream.write("".join(f"{printable(line)}\n" for line in lines))


def print_stream(lines: Iterable[str]) -> None:
    """Print each line as soon as it is ready, and stop if the reader closes the pipe."""
    with _stdout() as stream:
        for line in lines:
            print(printable(line), file=stream, flush=True)


def print_notice(message: str) -> None:
    print(f"gradstore: {printable(message)}", file=sys.stderr)


def print_result(result: Any, lines: Iterable[str], as_json: bool, **extra_fields: Any) -> None:
    """Print `lines` or, under `--json`, `result` with `extra_fields` added to it."""
    if as_json:
        data = _to_json(extra_fields) | _to_json(result) if extra_fields else _to_json(result)
        lines = json.dumps(data, indent=2, allow_nan=False).splitlines()
    print_lines(*lines)


def print_json_list(items: Iterable[Any]) -> None:
    """Stream a JSON list with one item on each line, so that a long list is never whole in memory."""
    with _stdout() as stream:
        separator = "["
        for item in items:
            stream.write(f"{separator}\n  {json_line(item)}")
            separator = ","
        stream.write("[]\n" if separator == "[" else "\n]\n")


def json_line(item: Any) -> str:
    return json.dumps(_to_json(item), allow_nan=False)


def print_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with _stdout() as stream:
        csv.writer(stream, lineterminator="\n").writerows(map(_csv_cell, row) for row in chain([header], rows))


def _csv_cell(cell: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def table_lines(header: Sequence[str], rows: Iterable[Sequence[object]], left: Sequence[int] = (0,)) -> Iterator[str]:
    """Format a table. The columns whose indices are in `left` are aligned left, and the others right."""
    cells = [[printable(cell_text(cell)) for cell in row] for row in (header, *rows)]
    widths = [min(max(map(len, column)), 80) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell.ljust(widths[i]) if i in left else cell.rjust(widths[i]) for i, cell in enumerate(row))
        yield "  ".join(padded).rstrip()


def cell_text(value: object) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def meta_text(meta: Mapping[Any, Any]) -> str:
    return " ".join(f"{key}={value if value is None else cell_text(_to_json(value))}" for key, value in meta.items())


def transfer_lines(report: gradstore.TransferReport, verb: str) -> list[str]:
    """Describe a transfer. The last line is the summary, and `verb` is a word such as "pushed"."""
    heads = [*report.refs.items(), *(("an unnamed head", cid) for cid in report.heads)]
    moved = f"{counted(report.versions, 'version')}: {size(report.moved_bytes)} in {counted(report.blocks, 'block')}"
    summary = f"{verb} {moved}" if report.versions or report.blocks else "up to date"
    return [*(f"{name} is at {cid}" for name, cid in heads), summary]


def version_fields(version: gradstore.Version) -> dict[str, Any]:
    names = ("parents", "step", "expired", "taped", "boundary", "digest", "history_digest", "meta")
    return {"cid": str(version)} | {name: getattr(version, name) for name in names}


def _to_json(value: Any) -> Any:
    """Convert to what strict JSON can hold: CIDs, bytes, complex numbers, NaN and infinity become strings."""
    if isinstance(value, Mapping):
        return {str(key): _to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, int) and value.bit_length() > 4096:  # Python refuses to print it in decimal
        return hex(value)
    if isinstance(value, CID | complex) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    if is_dataclass(value):
        return {field.name: _to_json(getattr(value, field.name)) for field in fields(value)}
    return value
