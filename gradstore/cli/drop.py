import click

from gradstore.cli.common import json_option, progress_bar
from gradstore.cli.output import print_json, say, size
from gradstore.cli.retention import dry_run_option, store_to_change
from gradstore.runtime.text import counted


@click.command("drop")
@click.argument("names", metavar="[REF]...", nargs=-1)
@click.option("--heads", is_flag=True, help="All unnamed heads.")
@dry_run_option
@json_option
def command(names: tuple[str, ...], heads: bool, dry_run: bool, as_json: bool) -> None:
    """Remove refs, or unnamed heads by CID; gc then frees their versions."""
    if not names and not heads:
        raise click.UsageError("name a ref or an unnamed head to drop, or give --heads")
    with progress_bar("Dropping"):
        report = store_to_change(dry_run).drop(*names, heads=heads, dry_run=dry_run)
    dropped = {name: str(cid) for name, cid in report.dropped.items()}
    if as_json:
        counts = {"versions": report.versions, "freed_bytes": report.freed_bytes}
        print_json({"dry_run": dry_run, "dropped": dropped, **counts})
        return
    for name, cid in dropped.items():
        what = f"the unnamed head {cid}" if name == cid else f"{name} at {cid}"
        say(f"{'would drop' if dry_run else 'dropped'} {what}")
    if not dropped:
        say("there is no unnamed head")
    elif dry_run:
        say(f"gc would then free {counted(report.versions or 0, 'version')} and {size(report.freed_bytes or 0)}")
    else:
        say("`gradstore gc` frees the room; until then `gradstore rescue` brings the versions back")
