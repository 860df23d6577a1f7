from dataclasses import asdict

import click

from gradstore.cli.common import json_option, progress_bar
from gradstore.cli.output import print_json, say, size
from gradstore.cli.retention import dry_run_option, store_to_change


@click.command("compact")
@dry_run_option
@json_option
def command(dry_run: bool, as_json: bool) -> None:
    """Give the room that gc has made back to the file system.

    No other process may have the store open, and the disk needs room for a copy of what stays.
    """
    with progress_bar("Compacting"):
        report = store_to_change(dry_run).compact(dry_run=dry_run)
    if as_json:
        print_json({"dry_run": dry_run, **asdict(report), "freed_bytes": report.freed_bytes})
    else:
        change = f"from {size(report.before_bytes)} to {size(report.after_bytes)}"
        say(f"{'would free' if dry_run else 'freed'} {size(report.freed_bytes)}, {change}")
