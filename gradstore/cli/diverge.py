import click

from gradstore import tensorlogic
from gradstore.cli.common import PROBLEM_FOUND, command_line, open_other, open_store, other_option
from gradstore.cli.output import json_option, print_result, progress_bar


@click.command("diverge")
@click.argument("a")
@click.argument("b")
@other_option
@click.option("--rtol", type=float, default=0.0, help="The relative difference in a value to accept as rounding.")
@click.option("--atol", type=float, default=0.0, help="The absolute difference in a value to accept as rounding.")
@json_option
def command(a: str, b: str, other: str | None, rtol: float, atol: float, as_json: bool) -> int:
    """Find the first step at which two runs differ; exit 1 if there is one.

    Only the steps and tensors that both runs have are compared: bit for bit, unless a tolerance is given.
    """
    store, other_store = open_store(), open_other(other)
    with progress_bar("Comparing") as progress:
        found = tensorlogic.diverge(store, a, b, other=other_store, rtol=rtol, atol=atol, progress=progress)
    if found:
        diff = command_line("diff", f"{a}@{found.step}", f"{b}@{found.step}", *(("--other", other) if other else ()))
        hint = [f"See by how much: {diff}"] if found.cause in (None, "gradients") else []
        print_result(found, [found.message, *hint], as_json, message=found.message)
        return PROBLEM_FOUND
    end_a, end_b = next(store.log(a)).step, next((other_store or store).log(b)).step
    verdict = f"no difference{' beyond the tolerance' if rtol or atol else ''} in what the runs share"
    ends = "" if end_a == end_b else f"; {a} ends at step {end_a}, and {b} at step {end_b}"
    print_result(None, [verdict + ends], as_json)
    return 0
