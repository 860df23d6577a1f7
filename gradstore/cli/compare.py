from typing import Any

import click

from gradstore import files
from gradstore.cli.common import empty_to_none, reading_input
from gradstore.cli.output import json_option, print_result, progress_bar, table_lines
from gradstore.comparison import compare
from gradstore.runtime.text import share, size


@click.command("compare")
@click.argument("paths", metavar="FILE...", nargs=-1, required=True)
@click.option(
    "-c",
    "--codec",
    "codecs",
    metavar="CODEC",
    multiple=True,
    callback=empty_to_none,
    help="Measure only this codec. Can be repeated.",
)
@click.option("--feedback", type=click.Choice(["ef21", "residual"]), help="Use error feedback.")
@json_option
def command(paths: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Print the size, error and speed of `lossless` and the lossy codecs on your gradients.

    The files are consecutive steps. No store is needed.
    """
    with progress_bar("Comparing") as progress:
        with reading_input():
            steps = [files.load(path) for path in paths]
        results = compare(steps, progress=progress, **options)
    header = ("codec", "stored", "of raw", "bits a value", "error", "put MB/s", "get MB/s")
    rows = (
        (
            each.codec,
            size(each.stored_bytes),
            share(each.stored_bytes, each.raw_bytes),
            f"{each.bits_per_value:.2f}",
            f"{each.error:.2g}",
            f"{each.put_bytes_per_second / 1e6:.0f}",
            f"{each.get_bytes_per_second / 1e6:.0f}",
        )
        for each in results
    )
    print_result(results, table_lines(header, rows), as_json)
