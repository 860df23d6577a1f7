from typing import Any

import click

from gradstore import tensorlogic
from gradstore.cli.common import PROBLEM_FOUND, attachment_option, names_option, open_other, open_store, other_option
from gradstore.cli.output import json_option, print_result, progress_bar, table_lines
from gradstore.report.tables import DIFFERENCE_HEADER, difference_row


@click.command("diff")
@click.argument("a")
@click.argument("b")
@other_option
@names_option
@attachment_option
@json_option
def command(other: str | None, as_json: bool, **options: Any) -> int:
    """Compare two versions tensor by tensor; exit 1 if they differ."""
    with progress_bar("Comparing"):
        found = tensorlogic.diff(open_store(), other=open_other(other), **options)
    table = table_lines(DIFFERENCE_HEADER, map(difference_row, found), left=(0, 1, 2, 4))
    print_result(found, table if found else ["no difference"], as_json)
    return PROBLEM_FOUND if found else 0
