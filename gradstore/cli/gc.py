import click

from gradstore.cli.common import command_line, dry_run_option, is_remote, open_existing
from gradstore.cli.output import json_option, print_result, progress_bar
from gradstore.runtime.text import counted, size


@click.command("gc")
@click.option(
    "--grace",
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="On a remote, leave objects younger than this, so that a running push need not send them again; even 0 is "
    "safe.  [default: 3600]",
)
@dry_run_option
@json_option
def command(grace: float | None, dry_run: bool, as_json: bool) -> None:
    """Delete dropped versions and expired payloads; safe while others write."""
    store = open_existing(dry_run)
    with progress_bar("Collecting") as progress:
        report = store.gc(grace=grace, dry_run=dry_run, progress=progress)
    freed = f"{size(report.freed_bytes)} in {counted(report.blocks, 'object' if is_remote(store) else 'block')}"
    freed += f", with {counted(report.versions, 'dropped version')}" if report.versions else ""
    advice = "" if is_remote(store) else f"; `{command_line('compact')}` shrinks the file"
    lines = [f"would free {freed}" if dry_run else f"freed {freed}{advice}"] if report.blocks else []
    if report.spared_bytes:
        lines.append(f"left {size(report.spared_bytes)} that was written too recently; --grace 0 frees that too")
    print_result(report, lines or ["there is nothing to free"], as_json, dry_run=dry_run)
