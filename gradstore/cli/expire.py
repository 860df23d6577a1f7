import click

from gradstore.cli.common import command_line, dry_run_option, is_remote, open_existing
from gradstore.cli.output import json_option, print_result, progress_bar
from gradstore.runtime.text import counted, listed, size


@click.command("expire")
@click.argument("name", metavar="REF")
@click.option("--keep-last", type=click.IntRange(0), metavar="N", help="Keep the newest N versions.  [default: 1]")
@click.option("--keep-every", type=click.IntRange(1), metavar="N", help="Keep the steps that are multiples of N.")
@dry_run_option
@json_option
def command(name: str, keep_last: int | None, keep_every: int | None, dry_run: bool, as_json: bool) -> None:
    """Expire the payloads of a ref's older versions; gc then deletes them.

    Digests, statistics and meta are kept. So are the payloads that another ref or head needs and, in a recorded run,
    the payloads that are needed to restore the kept steps.
    """
    if keep_last is None and keep_every is None:
        raise click.UsageError("say what to keep: give --keep-last, --keep-every or both")
    store = open_existing(dry_run)
    with progress_bar("Expiring"):
        report = store.expire(name, keep_last=keep_last, keep_every=keep_every, dry_run=dry_run)
    versions = f"{counted(report.expired, 'version')} of {name}"
    if dry_run:
        lines = [f"would expire {versions}; gc would then free {size(report.freed_bytes or 0)}"]
    else:
        lines = [f"expired {versions}" + (f"; `{command_line('gc')}` frees the space" if report.expired else "")]
    if report.expired and is_remote(store):
        lines.append("a push from a store that still has these payloads sends them again")
    if report.replayed:
        lines.append(f"kept {counted(report.replayed, 'older version')} from which the kept steps are restored")
    if report.spared:
        others = listed(report.spared_for, 5)
        lines.append(f"spared {counted(report.spared, 'version')} that other refs or heads need: {others}")
    print_result(report, lines, as_json, dry_run=dry_run)
