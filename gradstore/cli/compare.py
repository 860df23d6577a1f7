from dataclasses import asdict
from typing import Literal

import click

from gradstore import files
from gradstore.cli.common import json_option, progress_bar, reading_input
from gradstore.cli.output import print_json, share, size, table
from gradstore.comparison import compare


@click.command("compare")
@click.argument("paths", metavar="FILE...", nargs=-1, required=True)
@click.option("-c", "--codec", "codecs", metavar="CODEC", multiple=True, help="Only these, instead of all.")
@click.option("--feedback", type=click.Choice(["ef21", "residual"]), help="Use error feedback.")
@json_option
def command(
    paths: tuple[str, ...], codecs: tuple[str, ...], feedback: Literal["ef21", "residual"] | None, as_json: bool
) -> None:
    """Print size, error and speed of every codec on your gradients.

    The files are consecutive steps. No store is needed.
    """
    with progress_bar("Comparing") as progress:
        with reading_input():
            steps = [files.load(path) for path in paths]
        results = compare(steps, codecs or None, feedback=feedback, progress=progress)
    if as_json:
        print_json(list(map(asdict, results)))
        return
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
    table(("codec", "stored", "of raw", "bits a value", "error", "put MB/s", "get MB/s"), rows)
