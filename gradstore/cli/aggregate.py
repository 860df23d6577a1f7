from typing import Any

import click

from gradstore import tensorlogic
from gradstore.analysis.reductions import DEFAULT_BETA, DEFAULT_TRIM, METHODS
from gradstore.cli.common import progress_bar
from gradstore.cli.output import say
from gradstore.cli.retention import store_to_change


@click.command("aggregate")
@click.argument("revisions", metavar="REV...", nargs=-1, required=True)
@click.option("--method", default="mean", show_default=True, help=f"One of {', '.join(METHODS)}.")
@click.option("-w", "--weights", metavar="X,Y,...", help="For the mean or the sum: one for each REV.")
@click.option("--beta", type=float, help=f"For momentum; by default {DEFAULT_BETA}.")
@click.option("--trim", type=float, help=f"The share that trimmed_mean drops at each end; by default {DEFAULT_TRIM}.")
@click.option("--clip", type=float, metavar="NORM", help="First scale each input down to this L2 norm.")
@click.option("--allow-nonfinite", is_flag=True, help="Accept NaN and infinity.")
@click.option("-r", "--ref", metavar="NAME", help="Create this ref, or move it on from one of the inputs.")
@click.option("--step", type=int, help="The result's step; by default the first REV's plus one.")
@click.option("-c", "--codec", default="lossless", show_default=True, help="The result's codec.")
def command(revisions: tuple[str, ...], method: str, weights: str | None, **options: Any) -> None:
    """Combine versions into a new one, and print its CID."""
    try:
        numbers = None if weights is None else list(map(float, weights.split(",")))
    except ValueError:
        raise click.BadParameter(f"{weights!r} is not numbers joined by commas", param_hint="--weights") from None
    store = store_to_change()
    with progress_bar("Aggregating") as progress:
        cid = tensorlogic.aggregate(store, revisions, method, weights=numbers, progress=progress, **options)
    say(str(cid))
