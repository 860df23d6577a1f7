from typing import Any

import click

import gradstore
from gradstore import recording
from gradstore.analysis.ranks import any_rank
from gradstore.cli.common import names_option, open_store, optimizer_option
from gradstore.cli.get import output_option, save_output
from gradstore.cli.output import progress_bar
from gradstore.recording import run
from gradstore.values import frameworks
from gradstore.values.names import select


@click.command("restore")
@click.argument("revision", metavar="REV")
@output_option
@names_option
@click.option("--trained", is_flag=True, help="Only the weights that were trained, such as a LoRA adapter.")
@optimizer_option
@click.option("--approximate", is_flag=True, help="Accept a result that replay cannot reproduce bit for bit.")
def command(
    revision: str, output: str, names: tuple[str, ...] | None, trained: bool, optimizer: Any, approximate: bool
) -> None:
    """Write the weights and buffers after a step of a recorded run to a file.

    The shards of a sharded run are joined into whole tensors.
    """
    store = open_store()
    with progress_bar("Replaying") as progress:
        if is_torch_run(store, revision):
            from gradstore.torch.restoring import stored_weights_at

            weights = stored_weights_at(store, revision, optimizer, names, trained, approximate, progress)
        else:
            state = recording.restore(store, revision, approximate=approximate, progress=progress).state
            weights = state["weights"] | ({} if trained else state["buffers"])
            wanted = select(names, weights, revision) if names else weights
            weights = {name: each for name, each in weights.items() if name in wanted}
    save_output(weights, output)


def is_torch_run(store: gradstore.Store, revision: str) -> bool:
    version = run.recorded(store, any_rank(store, revision))
    is_torch = bool(run.environment_at(store, version)["framework"] == "torch")
    if is_torch:
        frameworks.builder("torch")  # raises a clear error if PyTorch is not installed
    return is_torch
