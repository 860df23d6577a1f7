"""Print results. Names and meta come from whoever wrote the store, so they stay text: no escape code gets through."""

import json
import math
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import gradstore


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def say(line: str = "") -> None:
    _write(printable(line))


def _write(text: str) -> None:
    try:
        print(text, flush=True)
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
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def size(count: int) -> str:
    power = min(len(str(count)) - 1, 15) // 3
    return f"{count / 1000**power:.1f} {'kMGTP'[power - 1]}B" if power else f"{count} B"


def share(stored: int, raw: int) -> str:
    return f"{stored / raw:.1%}" if raw else "-"


def meta_text(meta: Mapping[Any, Any]) -> str:
    return " ".join(f"{key}={_cell(_plain(value))}" for key, value in meta.items())


def version_fields(version: gradstore.Version) -> dict[str, Any]:
    return {
        "cid": str(version),
        "parents": [str(parent) for parent in version.parents],
        "step": version.step,
        "digest": version.digest,
        "history_digest": version.history_digest,
        "meta": version.meta,
    }


def print_json(data: Any) -> None:
    _write(json.dumps(_plain(data), indent=2, allow_nan=False))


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
