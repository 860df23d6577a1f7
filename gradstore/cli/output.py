"""Print results. Names and meta come from whoever wrote the store, so they stay text: no escape code gets through."""

import csv
import io
import json
import math
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import gradstore
from gradstore.runtime.text import printable, share, size

__all__ = [
    "meta_text",
    "print_csv",
    "print_json",
    "print_json_list",
    "printable",
    "say",
    "share",
    "size",
    "table",
    "tell",
    "version_fields",
]

_FORMULA_STARTS = ("=", "+", "-", "@")


def say(line: str = "") -> None:
    _write(printable(line))


def tell(remark: str) -> None:
    """On stderr, since it is no result."""
    print(f"gradstore: {printable(remark)}", file=sys.stderr)


def _write(text: str, end: str = "\n") -> None:
    try:
        print(text, end=end, flush=True)
    except BrokenPipeError:  # as under `| head`: the work goes on, unheard
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def table(header: Sequence[str], rows: Iterable[Sequence[object]], left: Sequence[int] = (0,)) -> None:
    """Columns are aligned right, but for those in `left`."""
    cells = [[printable(_cell(cell)) for cell in row] for row in (header, *rows)]
    widths = [min(max(map(len, column)), 80) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join(cell.ljust(widths[at]) if at in left else cell.rjust(widths[at]) for at, cell in enumerate(row))
        for row in cells
    )
    _write("\n".join(line.rstrip() for line in lines))


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def meta_text(meta: Mapping[Any, Any]) -> str:
    return " ".join(f"{key}={value if value is None else _cell(_plain(value))}" for key, value in meta.items())


def version_fields(version: gradstore.Version) -> dict[str, Any]:
    return {
        "cid": str(version),
        "parents": [str(parent) for parent in version.parents],
        "step": version.step,
        "expired": version.expired,
        "boundary": version.boundary,
        "digest": version.digest,
        "history_digest": version.history_digest,
        "meta": version.meta,
    }


def print_json(data: Any) -> None:
    _write(json.dumps(_plain(data), indent=2, allow_nan=False))


def print_json_list(items: Iterable[Any]) -> None:
    """An item a line, so that a long list need never be whole in memory."""
    before = "["
    for item in items:
        _write(f"{before}\n  {json.dumps(_plain(item), allow_nan=False)}", end="")
        before = ","
    _write("[]" if before == "[" else "\n]")


def print_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A gap is an empty field. Text that a spreadsheet would take for a formula gets an apostrophe before it."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    for row in chain([header], rows):
        writer.writerow([_inert(cell) if isinstance(cell, str) else cell for cell in row])
        if buffer.tell() > 1 << 16:
            _write(buffer.getvalue(), end="")
            buffer.seek(0)
            buffer.truncate()
    _write(buffer.getvalue(), end="")


def _inert(text: str) -> str:
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _plain(value: Any) -> Any:
    """JSON has no NaN, bytes or complex numbers, so those become strings."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, int) and value.bit_length() > 4096:  # Python refuses to print it in decimal
        return hex(value)
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    return value
