from typing import Any

import click

from gradstore import Store, files
from gradstore.cli.common import attachment_option, names_option, open_store
from gradstore.cli.output import print_notice, progress_bar
from gradstore.errors import NotFoundError
from gradstore.files.saving import check_file_path, kind_of_suffix, kind_to_write
from gradstore.runtime.text import listed
from gradstore.values import frameworks
from gradstore.values.names import select


def _checked_output(context: click.Context, parameter: click.Parameter, path: str) -> str:
    kind_to_write(path)  # refuse a bad name before any work is done
    return path


output_option = click.option(
    "-o",
    "--output",
    metavar="FILE",
    required=True,
    callback=_checked_output,
    help="The file to write: .safetensors, .npy, .npz or .pt.",
)


@click.command("get")
@click.argument("revision", metavar="REV")
@click.option("-o", "--output", metavar="FILE|DIR/", required=True, help="The file to write, or a new folder.")
@names_option
@attachment_option
@click.option("--approximate", is_flag=True, help="Accept a taped step that this machine rounds differently.")
@click.option("--inputs", is_flag=True, help="Write the batch of a taped step instead of its gradients.")
def command(revision: str, output: str, inputs: bool, **options: Any) -> None:
    """Write a version to a file or a folder.

    A folder, safetensors file or torch.save file that `put` stored comes back byte for byte. With another format's
    suffix, the value is converted: to .safetensors, .npy, .npz, or torch.save (.pt, .pth, .ckpt, .bin, .pth.tar).
    """
    if inputs and (options["attachment"] is not None or options["approximate"]):
        raise click.UsageError("--inputs cannot be combined with --attachment or --approximate")
    if kind_of_suffix(output) and not output.endswith("/"):
        check_file_path(output)
    try:
        store = open_store()
    except NotFoundError as error:
        raise NotFoundError(f"cannot write {output}: {error}") from None
    if inputs:
        save_output(_batch(store, revision, options["names"]), output)
        return
    with progress_bar("Writing") as progress:
        left_out = files.get(store, revision, output, progress=progress, **options)
    _report_left_out(output, left_out)


def _batch(store: Store, revision: str, patterns: tuple[str, ...] | None) -> dict[str, Any]:
    frameworks.builder("torch")  # raises a clear error if PyTorch is not installed
    from gradstore.torch import inputs_at

    batch = inputs_at(store, revision)
    wanted = select(patterns, batch, f"the batch of {revision}") if patterns else batch
    return {name: tensor for name, tensor in batch.items() if name in wanted}


def save_output(value: object, output: str) -> None:
    _report_left_out(output, files.save(value, output))


def _report_left_out(output: str, names: list[str]) -> None:
    if names:
        print_notice(f"{output} lacks {listed(list(map(repr, names)), 5)}: only a .pt file can hold non-tensors")
