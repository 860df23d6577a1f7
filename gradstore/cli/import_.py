import os
import sys
from typing import Any

import click

from gradstore.cli.common import force_option, open_store, to_option
from gradstore.cli.output import json_option, print_result, progress_bar, transfer_lines


@click.command("import")
@click.argument("file", default="-")
@to_option
@force_option
@json_option
def command(file: str, as_json: bool, **options: Any) -> None:
    """Check a CAR file, by default stdin, and add its histories to the store."""
    if file == "-" and sys.stdin.isatty():
        raise click.UsageError("name a CAR file, or pipe one in")
    click.Path(exists=True, allow_dash=True)(os.path.expanduser(file))  # a missing file must not create a store
    source = sys.stdin.buffer if file == "-" else file
    with progress_bar("Importing") as progress:
        report = open_store("a").import_car(source, progress=progress, **options)
    print_result(report, transfer_lines(report, "imported"), as_json)
