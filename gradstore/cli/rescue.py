import click

from gradstore.cli.common import json_option, progress_bar
from gradstore.cli.output import print_json, say
from gradstore.cli.retention import store_to_change


@click.command("rescue")
@json_option
def command(as_json: bool) -> None:
    """Rebuild damaged records, and keep lost versions as unnamed heads.

    It also brings back what was dropped since the last gc.
    """
    with progress_bar("Searching"):
        report = store_to_change().rescue()
    if as_json:
        print_json({"removed": report.removed, "heads": list(map(str, report.heads))})
        return
    for key in report.removed:
        say(f"removed the damaged record {key}")
    for head in report.heads:
        say(f"found {head}, which is now an unnamed head")
    if not report.heads:
        say("no version was lost")
