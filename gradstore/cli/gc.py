from dataclasses import asdict

import click

from gradstore.cli.common import json_option, progress_bar
from gradstore.cli.output import print_json, say, size
from gradstore.cli.retention import dry_run_option, store_to_change
from gradstore.runtime.text import counted


@click.command("gc")
@dry_run_option
@json_option
def command(dry_run: bool, as_json: bool) -> None:
    """Delete what was dropped or expired; safe beside running writers."""
    with progress_bar("Collecting") as progress:
        report = store_to_change(dry_run).gc(dry_run=dry_run, progress=progress)
    if as_json:
        print_json({"dry_run": dry_run, **asdict(report)})
    elif not report.blocks:
        say("there is nothing to free")
    else:
        what = f"{size(report.freed_bytes)} in {counted(report.blocks, 'block')}"
        what += f", with {counted(report.versions, 'dropped version')}" if report.versions else ""
        say(f"would free {what}" if dry_run else f"freed {what}; `gradstore compact` shrinks the file")
