import sys
from typing import Any

import click

from gradstore.cli.common import depth_option, empty_to_none, open_store, revisions_argument
from gradstore.cli.output import json_option, print_result, progress_bar, transfer_lines


@click.command("export")
@revisions_argument
@click.option("-o", "--output", metavar="FILE", default="-", help="The CAR file to write; by default stdout.")
@click.option("--since", metavar="REV", multiple=True, callback=empty_to_none, help="Leave out the history of REV.")
@depth_option
@json_option
def command(output: str, as_json: bool, **options: Any) -> None:
    """Write histories, by default all, to a CAR file."""
    to_stdout = output in ("-", "/dev/stdout", "/dev/fd/1")  # then the summary must not go to stdout too
    if to_stdout and (as_json or sys.stdout.isatty()):
        raise click.UsageError("name a file with -o, or pipe the output without --json")
    with progress_bar("Exporting") as progress:
        report = open_store().export_car(file=sys.stdout.buffer if to_stdout else output, progress=progress, **options)
    lines = transfer_lines(report, "exported")
    if to_stdout:
        print(lines[-1], file=sys.stderr)
    else:
        print_result(report, [*lines, f"the file's root is {report.roots[0]}"], as_json)
