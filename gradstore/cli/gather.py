from typing import get_args

import click

from gradstore import files, tensorlogic
from gradstore.analysis.gather import Part
from gradstore.cli.common import names_option, open_store, progress_bar
from gradstore.cli.get import save_and_tell


@click.command("gather")
@click.argument("revision", metavar="REV")
@click.option("-o", "--output", metavar="FILE", required=True, help="Ends in .safetensors, .npy, .npz or .pt.")
@click.option(
    "--part",
    type=click.Choice(get_args(Part)),
    default="gradients",
    show_default=True,
    help="The others are a snapshot's.",
)
@names_option
def command(revision: str, output: str, part: Part, names: tuple[str, ...]) -> None:
    """Write the whole tensors of a step that was recorded in shards."""
    files.kind_for(output)
    store = open_store()
    with progress_bar("Gathering"):
        whole = tensorlogic.gather(store, revision, part, names=names or None)
    save_and_tell(whole, output, None)
