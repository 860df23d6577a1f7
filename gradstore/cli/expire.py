from dataclasses import asdict

import click

from gradstore.cli.common import json_option, progress_bar
from gradstore.cli.output import print_json, say, size
from gradstore.cli.retention import dry_run_option, store_to_change
from gradstore.runtime.text import counted, listed

NAMES_SHOWN = 5


@click.command("expire")
@click.argument("name", metavar="REF")
@click.option("--keep-last", type=click.IntRange(0), metavar="N", help="Keep the newest N versions.  [default: 1]")
@click.option("--keep-every", type=click.IntRange(1), metavar="N", help="Keep the steps that are multiples of N.")
@dry_run_option
@json_option
def command(name: str, keep_last: int | None, keep_every: int | None, dry_run: bool, as_json: bool) -> None:
    """Let the older payloads of a ref go; gc then frees them.

    Digests, statistics and meta stay. So does all that another ref or head needs, and in a recorded run all that
    restoring the kept steps needs.
    """
    if keep_last is None and keep_every is None:
        raise click.UsageError("say what to keep: give --keep-last, --keep-every or both")
    with progress_bar("Expiring"):
        report = store_to_change(dry_run).expire(name, keep_last=keep_last, keep_every=keep_every, dry_run=dry_run)
    if as_json:
        print_json({"dry_run": dry_run, **asdict(report)})
        return
    versions = counted(report.expired, "version")
    if dry_run:
        say(f"would expire {versions} of {name}; gc would then free {size(report.freed_bytes or 0)}")
    else:
        say(f"expired {versions} of {name}" + ("; `gradstore gc` frees the room" if report.expired else ""))
    if report.replayed:
        say(f"kept {counted(report.replayed, 'older version')} from which the kept steps are restored")
    if report.spared:
        others = listed(report.spared_for, NAMES_SHOWN)
        say(f"spared {counted(report.spared, 'version')} that other refs or heads need: {others}")
