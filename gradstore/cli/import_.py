import sys

import click

from gradstore.cli.common import json_option, open_store, progress_bar
from gradstore.cli.transfer import force_option, print_report, to_option


@click.command("import")
@click.argument("file", type=click.Path(exists=True, allow_dash=True), default="-")
@to_option
@force_option
@json_option
def command(file: str, to: str | None, force: bool, as_json: bool) -> None:
    """Check a CAR file, or stdin, and add its histories."""
    if file == "-" and sys.stdin.isatty():
        raise click.UsageError("name a CAR file, or pipe one in")
    store = open_store("a")
    with progress_bar("Importing") as progress:
        report = store.import_car(sys.stdin.buffer if file == "-" else file, to=to, force=force, progress=progress)
    print_report(report, "imported", as_json)
