import click

from gradstore import files, recording
from gradstore.cli.common import open_store, progress_bar
from gradstore.cli.get import save_and_tell
from gradstore.cli.recorded import is_torch_run


@click.command("restore")
@click.argument("revision", metavar="REV")
@click.option("-o", "--output", metavar="FILE", required=True, help="Ends in .safetensors, .npz or .pt.")
@click.option("--approximate", is_flag=True, help="Go as near as replay gets, where it cannot be exact.")
def command(revision: str, output: str, approximate: bool) -> None:
    """Write the weights and buffers after a step of a recorded run; whole ones, if it is sharded."""
    files.kind_for(output)
    store = open_store()
    with progress_bar("Replaying") as progress:
        if is_torch_run(store, revision):
            from gradstore.torch import weights_at

            weights = weights_at(store, revision, approximate=approximate, progress=progress)
        else:
            state = recording.restore(store, revision, approximate=approximate, progress=progress).state
            weights = state["weights"] | state["buffers"]
    save_and_tell(weights, output, None)
