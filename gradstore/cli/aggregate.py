from typing import Any

import click

from gradstore.analysis.aggregate import DEFAULT_BETA, DEFAULT_TRIM, METHODS, aggregate
from gradstore.cli.common import open_existing
from gradstore.cli.output import print_lines, progress_bar


def _parse_weights(text: str) -> list[float]:
    return list(map(float, text.split(",")))  # click reports a ValueError as an invalid value of the option


@click.command("aggregate")
@click.argument("revisions", metavar="REV...", nargs=-1, required=True)
@click.option("--method", default="mean", show_default=True, help=f"One of {', '.join(METHODS)}.")
@click.option("-w", "--weights", type=_parse_weights, metavar="X,Y,...", help="For mean or sum: a weight for each REV.")
@click.option("--beta", type=float, help=f"For momentum: the decay factor.  [default: {DEFAULT_BETA}]")
@click.option("--trim", type=float, help=f"For trimmed_mean: the share dropped at each end.  [default: {DEFAULT_TRIM}]")
@click.option("--clip", type=float, metavar="NORM", help="First scale each input down to this L2 norm.")
@click.option("--allow-nonfinite", is_flag=True, help="Accept NaN and infinity.")
@click.option("-r", "--ref", metavar="NAME", help="Create this ref, or advance it from one of the inputs.")
@click.option("--step", type=int, help="The result's step; by default the first REV's step plus one.")
@click.option("-c", "--codec", default="lossless", show_default=True, help="The result's codec.")
def command(**options: Any) -> None:
    """Combine versions into a new version, and print its CID."""
    with progress_bar("Aggregating") as progress:
        cid = aggregate(open_existing(), progress=progress, **options)
    print_lines(str(cid))
