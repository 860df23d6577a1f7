import warnings
from dataclasses import asdict

import click

from gradstore import tensorlogic
from gradstore.cli.common import (
    PROBLEM_FOUND,
    command_line,
    json_option,
    open_other,
    open_store,
    other_option,
    progress_bar,
)
from gradstore.cli.output import print_json, say, tell


@click.command("diverge")
@click.argument("a")
@click.argument("b")
@other_option
@click.option("--rtol", type=float, default=0.0, help="The relative difference of a value to put down to rounding.")
@click.option("--atol", type=float, default=0.0, help="The absolute difference of a value to put down to rounding.")
@json_option
def command(a: str, b: str, other: str | None, rtol: float, atol: float, as_json: bool) -> int:
    """Find the first step at which two runs differ; exit 1 if any.

    Only the steps and tensors that both runs have count. Without a tolerance, every bit does.
    """
    store, second = open_store(), open_other(other)
    with progress_bar("Comparing") as progress, warnings.catch_warnings(record=True) as doubts:
        warnings.simplefilter("always", UserWarning)
        found = tensorlogic.diverge(store, a, b, other=second, rtol=rtol, atol=atol, progress=progress)
    for doubt in doubts:
        tell(str(doubt.message))
    if as_json:
        print_json(found and asdict(found) | {"message": found.message})
    elif found:
        say(found.message)
        options = ("--other", other) if other else ()
        if found.cause in (None, "gradients"):
            say(f"See by how much: {command_line('diff', f'{a}@{found.step}', f'{b}@{found.step}', *options)}")
    else:
        ends = next(store.log(a)).step, next((second or store).log(b)).step
        extent = "" if ends[0] == ends[1] else f"; {a} ends at step {ends[0]}, and {b} at step {ends[1]}"
        say(f"no difference{' beyond the tolerance' * bool(rtol or atol)} in what the runs share{extent}")
    return PROBLEM_FOUND if found else 0
