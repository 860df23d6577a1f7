import click

from gradstore.cli.common import dry_run_option, open_existing
from gradstore.cli.output import json_option, print_result, progress_bar
from gradstore.runtime.text import counted, size


@click.command("gc")
@dry_run_option
@json_option
def command(dry_run: bool, as_json: bool) -> None:
    """Delete dropped versions and expired payloads; safe while others write."""
    with progress_bar("Collecting") as progress:
        report = open_existing(dry_run).gc(dry_run=dry_run, progress=progress)
    freed = f"{size(report.freed_bytes)} in {counted(report.blocks, 'block')}"
    freed += f", with {counted(report.versions, 'dropped version')}" if report.versions else ""
    line = f"would free {freed}" if dry_run else f"freed {freed}; `gradstore compact` shrinks the file"
    print_result(report, [line if report.blocks else "there is nothing to free"], as_json, dry_run=dry_run)
