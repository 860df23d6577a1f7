import shlex
from typing import Any

import click

from gradstore import tensorboard
from gradstore.cli.common import names_option, open_store, revisions_argument
from gradstore.cli.output import json_option, print_result, progress_bar


@click.command("tensorboard")
@revisions_argument
@click.option("-o", "--output", "folder", metavar="DIR", required=True, help="The folder for the runs' subfolders.")
@names_option
@click.option(
    "--every", type=click.IntRange(1), default=1, metavar="N", help="Write each tensor's statistics every N steps."
)
@json_option
def command(folder: str, as_json: bool, **options: Any) -> None:
    """Write logged values and gradient statistics as TensorBoard event files.

    Without a REV, all refs are written. A second call replaces the files of the first.
    """
    with progress_bar("Writing") as progress:
        files = tensorboard.write(open_store(), folder=folder, progress=progress, **options)
    lines = [f"wrote {run} to {file.parent}" for run, file in files.items()]
    lines.append(f"view with: tensorboard --logdir {shlex.quote(folder)}")
    print_result({run: str(file) for run, file in files.items()}, lines, as_json)
