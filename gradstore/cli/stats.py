from dataclasses import asdict

import click

from gradstore.cli.common import json_option, open_store, optional_revision, progress_bar
from gradstore.cli.output import print_json, say, share, size, table


@click.command("stats")
@optional_revision
@json_option
def command(revision: str | None, as_json: bool) -> None:
    """Count raw and stored bytes by run, tensor and codec."""
    with progress_bar("Counting") as progress:
        stats = open_store().stats(revision, progress=progress)
    if as_json:
        print_json(asdict(stats))
        return
    for title, usages in (("tensor", stats.tensors), ("codec", stats.codecs), ("run", stats.runs)):
        rows = (
            (
                name or '""',
                each.versions,
                size(each.raw_bytes),
                size(each.stored_bytes),
                share(each.stored_bytes, each.raw_bytes),
            )
            for name, each in sorted(usages.items(), key=lambda item: -item[1].stored_bytes)
        )
        table((title, "versions", "raw", "stored", "of raw"), rows)
        say()
    total, expired = stats.total, f", {stats.expired} of them expired," if stats.expired else ""
    folder = f"; the store's folder takes {size(stats.disk_bytes)}" if stats.disk_bytes else ""
    say(
        f"{total.versions} versions{expired} hold {size(total.raw_bytes)} in {size(total.stored_bytes)} "
        f"({share(total.stored_bytes, total.raw_bytes)}){folder}"
    )
