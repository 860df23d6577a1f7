from dataclasses import asdict

import click

from gradstore import tensorlogic
from gradstore.analysis.scan import SPIKE_FACTOR
from gradstore.cli.common import PROBLEM_FOUND, json_option, open_store, progress_bar
from gradstore.cli.output import print_json, say


@click.command("blame")
@click.argument("revision", metavar="RUN")
@click.option("--against", metavar="RUN", help="A run that should be the same, bit for bit.")
@click.option(
    "--spike-factor", type=float, default=SPIKE_FACTOR, show_default=True, help="The least ratio that is a spike."
)
@json_option
def command(revision: str, against: str | None, spike_factor: float, as_json: bool) -> int:
    """Name the rank at fault in a run of several; exit 1 if any.

    The store must hold the ref of every rank.
    """
    store = open_store()
    with progress_bar("Comparing") as progress:
        found = tensorlogic.blame(store, revision, against=against, spike_factor=spike_factor, progress=progress)
    if as_json:
        print_json(list(map(asdict, found)))
    else:
        for line in list(map(str, found)) or ["no rank stands out"]:
            say(line)
    return PROBLEM_FOUND if found else 0
