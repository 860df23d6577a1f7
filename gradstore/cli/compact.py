import click

from gradstore.cli.common import dry_run_option, open_existing
from gradstore.cli.output import json_option, print_result, progress_bar
from gradstore.runtime.text import size


@click.command("compact")
@dry_run_option
@json_option
def command(dry_run: bool, as_json: bool) -> None:
    """Return the space that gc has freed to the file system.

    No other process may have the store open, and the disk needs room for a copy of the remaining data.
    """
    with progress_bar("Compacting"):
        report = open_existing(dry_run).compact(dry_run=dry_run)
    change = f"from {size(report.before_bytes)} to {size(report.after_bytes)}"
    line = f"{'would free' if dry_run else 'freed'} {size(report.freed_bytes)}, {change}"
    print_result(report, [line], as_json, dry_run=dry_run, freed_bytes=report.freed_bytes)
