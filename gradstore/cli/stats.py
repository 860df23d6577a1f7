from collections.abc import Iterator

import click

import gradstore
from gradstore.cli.common import open_store, optional_revision
from gradstore.cli.output import json_option, print_result, progress_bar, table_lines
from gradstore.cli.steps import restorable_text, step_ranges
from gradstore.runtime.text import counted, share, size


@click.command("stats")
@optional_revision
@json_option
def command(revision: str | None, as_json: bool) -> None:
    """Say what is stored, what it costs and which steps can be restored."""
    store = open_store()
    with progress_bar("Counting") as progress:
        stats = store.stats(revision, progress=progress)
        heads = {name: next(store.log(name)) for name in stats.runs}
        restorable = {name: store.restorable(head) for name, head in heads.items()}
    raw, stored, percentage = _sizes(stats.total)
    expired = f", {stats.expired:,} of them expired," if stats.expired else ""
    folder = f"; the store's folder takes {size(stats.disk_bytes)}" if stats.disk_bytes else ""
    holds = "holds" if stats.total.versions == 1 else "hold"
    lines = [f"{counted(stats.total.versions, 'version')}{expired} {holds} {raw} in {stored} ({percentage}){folder}"]
    labels = {name: f"(unnamed) {name[-8:]}" for name, head in heads.items() if name == str(head.cid)}
    runs = (
        (labels.get(name, name), *row[1:], heads[name].step, restorable_text(heads[name], restorable[name]))
        for name, row in _rows(stats.runs)
    )
    header = ("versions", "raw", "stored", "of raw")
    if stats.runs:
        lines += ["", *table_lines(("run", *header, "last step", "restorable steps"), runs, left=(0, 6))]
    for title, usages in (("codec", stats.codecs), ("tensor", stats.tensors)):
        lines += ["", *table_lines((title, *header), (row for _, row in _rows(usages)))] if usages else []
    print_result(stats, lines, as_json, restorable={name: step_ranges(steps) for name, steps in restorable.items()})


def _rows(usages: dict[str, gradstore.Usage]) -> Iterator[tuple[str, tuple[object, ...]]]:
    """Each name with its row, largest first."""
    for name, usage in sorted(usages.items(), key=lambda item: -item[1].stored_bytes):
        yield name, (name or '""', usage.versions, *_sizes(usage))


def _sizes(usage: gradstore.Usage) -> tuple[str, str, str]:
    return size(usage.raw_bytes), size(usage.stored_bytes), share(usage.stored_bytes, usage.raw_bytes)
