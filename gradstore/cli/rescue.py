import click

from gradstore.cli.common import open_existing
from gradstore.cli.output import json_option, print_result, progress_bar


@click.command("rescue")
@json_option
def command(as_json: bool) -> None:
    """Rebuild damaged records, and recover lost versions as unnamed heads.

    It also recovers the versions that were dropped since the last gc.
    """
    with progress_bar("Searching"):
        report = open_existing().rescue()
    removed = [f"removed the damaged record {key}" for key in report.removed]
    found = [f"found {head}, which is now an unnamed head" for head in report.heads]
    print_result(report, removed + (found or ["no version was lost"]), as_json)
