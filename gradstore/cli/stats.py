import click

import gradstore
from gradstore.cli.common import open_store, optional_revision
from gradstore.cli.output import json_option, print_result, progress_bar, table_lines
from gradstore.runtime.text import share, size


@click.command("stats")
@optional_revision
@json_option
def command(revision: str | None, as_json: bool) -> None:
    """Count raw and stored bytes by run, tensor and codec."""
    with progress_bar("Counting") as progress:
        stats = open_store().stats(revision, progress=progress)
    lines = []
    for title, usages in (("tensor", stats.tensors), ("codec", stats.codecs), ("run", stats.runs)):
        largest_first = sorted(usages.items(), key=lambda item: -item[1].stored_bytes)
        rows = ((name or '""', usage.versions, *_sizes(usage)) for name, usage in largest_first)
        lines += [*table_lines((title, "versions", "raw", "stored", "of raw"), rows), ""]
    raw, stored, percentage = _sizes(stats.total)
    expired = f", {stats.expired} of them expired," if stats.expired else ""
    folder = f"; the store's folder takes {size(stats.disk_bytes)}" if stats.disk_bytes else ""
    lines.append(f"{stats.total.versions} versions{expired} hold {raw} in {stored} ({percentage}){folder}")
    print_result(stats, lines, as_json)


def _sizes(usage: gradstore.Usage) -> tuple[str, str, str]:
    return size(usage.raw_bytes), size(usage.stored_bytes), share(usage.stored_bytes, usage.raw_bytes)
