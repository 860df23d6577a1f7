import click

from gradstore.cli.common import command_line, dry_run_option, is_remote, open_existing
from gradstore.cli.output import json_option, print_result, progress_bar
from gradstore.runtime.text import counted, size


@click.command("drop")
@click.argument("names", metavar="[REF]...", nargs=-1)
@click.option("--heads", is_flag=True, help="Drop all unnamed heads.")
@dry_run_option
@json_option
def command(names: tuple[str, ...], heads: bool, dry_run: bool, as_json: bool) -> None:
    """Remove refs, or unnamed heads by CID; gc then deletes their versions."""
    if not names and not heads:
        raise click.UsageError("name a ref or an unnamed head to drop, or give --heads")
    with progress_bar("Dropping"):
        report = (store := open_existing(dry_run)).drop(*names, heads=heads, dry_run=dry_run)
    dropped = (f"the unnamed head {cid}" if n == str(cid) else f"{n} at {cid}" for n, cid in report.dropped.items())
    lines = [f"{'would drop' if dry_run else 'dropped'} {each}" for each in dropped]
    if not lines:
        lines.append("there is no unnamed head")
    elif dry_run:
        versions = counted(report.versions or 0, "version")
        lines.append(f"gc would then free {versions} and {size(report.freed_bytes or 0)}")
    else:
        undo = "" if is_remote(store) else "; until then, `rescue` can bring the versions back"
        lines.append(f"`{command_line('gc')}` frees the space{undo}")
    print_result(report, lines, as_json, dry_run=dry_run)
