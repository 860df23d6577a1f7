from typing import Any

import click

from gradstore import tensorlogic
from gradstore.analysis.scan import SPIKE_FACTOR
from gradstore.cli.common import PROBLEM_FOUND, open_store
from gradstore.cli.output import json_option, print_result, progress_bar


@click.command("blame")
@click.argument("revision", metavar="RUN")
@click.option("--against", metavar="RUN", help="A reference run that should be equal, bit for bit.")
@click.option("--spike-factor", default=SPIKE_FACTOR, show_default=True, help="The ratio to other ranks for a spike.")
@json_option
def command(as_json: bool, **options: Any) -> int:
    """Find the faulty rank of a distributed run; exit 1 if there is one.

    The store must hold the ref of every rank.
    """
    with progress_bar("Comparing") as progress:
        found = tensorlogic.blame(open_store(), progress=progress, **options)
    print_result(found, map(str, found) if found else ["no rank stands out"], as_json)
    return PROBLEM_FOUND if found else 0
