from typing import Any

import click

from gradstore.cli.common import attachment_option, names_option, open_store
from gradstore.cli.output import print_notice, progress_bar
from gradstore.files.saving import is_metadata, kind_to_write, save
from gradstore.runtime.text import listed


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
@output_option
@names_option
@attachment_option
@click.option("--approximate", is_flag=True, help="Accept a taped step that this machine rounds differently.")
def command(revision: str, output: str, **options: Any) -> None:
    """Write a version to a file."""
    store = open_store()
    with progress_bar("Reading"):
        value = store.get(revision, framework="torch" if kind_to_write(output) == "pt" else "numpy", **options)
        metadata = next(store.log(revision)).meta.get("safetensors")
    save_output(value, output, metadata if is_metadata(metadata) else None)


def save_output(value: object, output: str, metadata: dict[str, str] | None = None) -> None:
    if left_out := save(value, output, metadata=metadata):
        print_notice(f"{output} lacks {listed(list(map(repr, left_out)), 5)}: only a .pt file can hold non-tensors")
