from typing import Any

import click

from gradstore import tensorlogic
from gradstore.analysis.ranks import any_rank, split
from gradstore.cli.common import PROBLEM_FOUND, command_line, open_other, open_store, other_option
from gradstore.cli.output import json_option, print_result, progress_bar

noise_option = click.option(
    "--noise", metavar="REF", help="A run that differs from the first by rounding alone. It sets the tolerance."
)


@click.command("diverge")
@click.argument("a")
@click.argument("b")
@other_option
@click.option("--rtol", type=float, default=0.0, help="The relative difference in a value to accept as rounding.")
@click.option("--atol", type=float, default=0.0, help="The absolute difference in a value to accept as rounding.")
@noise_option
@json_option
def command(a: str, b: str, other: str | None, as_json: bool, **tolerance: Any) -> int:
    """Find the first step at which two runs differ, and why; exit 1 if there is one.

    Only the steps and tensors that both runs have are compared: bit for bit, unless a tolerance is given.
    """
    store, other_store = open_store(), open_other(other)
    with progress_bar("Comparing") as progress:
        found = tensorlogic.diverge(store, a, b, other=other_store, progress=progress, **tolerance)
    if found:
        lines = [f"step {found.step}: {found.summary}", *found.details]
        if found.cause in (None, "gradients") and any_rank(store, a) == a:
            revisions = (f"{split(each)[0]}@{found.step}" for each in (a, b))
            lines.append(f"See by how much: {command_line('diff', *revisions, *(('--other', other) if other else ()))}")
        print_result(found, lines, as_json, message=found.message)
        return PROBLEM_FOUND
    end_a, end_b = (next(own.log(any_rank(own, run))).step for own, run in ((store, a), (other_store or store, b)))
    verdict = f"no difference{' beyond the tolerance' if any(tolerance.values()) else ''} in what the runs share"
    ends = "" if end_a == end_b else f"; {a} ends at step {end_a}, and {b} at step {end_b}"
    print_result(None, [verdict + ends], as_json)
    return 0
