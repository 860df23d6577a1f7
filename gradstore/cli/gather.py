from typing import Any, get_args

import click

from gradstore.analysis.gather import Part, gather
from gradstore.cli.common import names_option, open_store
from gradstore.cli.get import output_option, save_output
from gradstore.cli.output import progress_bar


@click.command("gather")
@click.argument("revision", metavar="REV")
@output_option
@click.option(
    "--part", type=click.Choice(get_args(Part)), default="gradients", show_default=True, help="What to write."
)
@names_option
def command(output: str, **options: Any) -> None:
    """Join the ranks' shards of a step, and write the whole tensors to a file.

    Every part but the gradients requires a step that has a snapshot.
    """
    with progress_bar("Gathering"):
        tensors = gather(open_store(), **options)
    save_output(tensors, output)
