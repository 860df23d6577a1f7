import sys

import click

from gradstore.cli.common import json_option, open_store, progress_bar
from gradstore.cli.output import say
from gradstore.cli.transfer import depth_option, print_report, revisions_argument, summary


@click.command("export")
@revisions_argument
@click.option("-o", "--output", metavar="FILE", default="-", help="The CAR file; by default it goes to stdout.")
@click.option("--since", metavar="REV", multiple=True, help="Only what a store that has this history lacks.")
@depth_option
@json_option
def command(revisions: tuple[str, ...], output: str, since: tuple[str, ...], depth: int | None, as_json: bool) -> None:
    """Write histories, by default all, as a CAR file."""
    if output in ("/dev/stdout", "/dev/fd/1"):  # or the report would land in the file
        output = "-"
    if output == "-" and (as_json or sys.stdout.isatty()):
        raise click.UsageError("name a file with -o, or pipe the output without --json")
    store, file = open_store(), sys.stdout.buffer if output == "-" else output
    with progress_bar("Exporting") as progress:
        report = store.export_car(revisions or None, file, since=since or None, depth=depth, progress=progress)
    if output == "-":
        print(summary(report, "exported"), file=sys.stderr)
        return
    print_report(report, "exported", as_json)
    if not as_json:
        say(f"its root is {report.roots[0]}")
