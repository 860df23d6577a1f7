from dataclasses import asdict

import click

from gradstore import tensorlogic
from gradstore.cli.common import (
    PROBLEM_FOUND,
    json_option,
    names_option,
    open_other,
    open_store,
    other_option,
    progress_bar,
)
from gradstore.cli.output import print_json, say, table
from gradstore.report.tables import DIFFERENCE_HEADER, difference_row


@click.command("diff")
@click.argument("a")
@click.argument("b")
@other_option
@names_option
@click.option("-a", "--attachment", metavar="NAME", help="Compare this attachment instead of the versions' values.")
@json_option
def command(a: str, b: str, other: str | None, names: tuple[str, ...], attachment: str | None, as_json: bool) -> int:
    """Compare two versions tensor by tensor; exit 1 if they differ."""
    with progress_bar("Comparing"):
        found = tensorlogic.diff(
            open_store(), a, b, other=open_other(other), names=names or None, attachment=attachment
        )
    if as_json:
        print_json(list(map(asdict, found)))
    elif found:
        table(DIFFERENCE_HEADER, map(difference_row, found), left=(0, 1, 2, 4))
    else:
        say("no difference")
    return PROBLEM_FOUND if found else 0
