import click

from gradstore.cli.common import PROBLEM_FOUND, command_line, open_store
from gradstore.cli.output import json_option, print_result, progress_bar
from gradstore.demo import run_demo
from gradstore.runtime.text import share, size


@click.command("demo")
@click.option("--steps", type=click.IntRange(1), default=40, show_default=True, help="The number of training steps.")
@json_option
def command(steps: int, as_json: bool) -> int:
    """Record two runs that differ in one bit, find that bit, and write a report."""
    with progress_bar("Training") as progress:
        result = run_demo(open_store("a"), steps=steps, progress=progress)
    raw, stored, found = result.raw_bytes, result.stored_bytes, result.found
    loss = f"{result.first_loss:.2f} -> {result.last_loss:.2f}"
    checks = "every step came back bit for bit" if result.exact and result.verified else "PROBLEMS FOUND"
    location = f"step {found.step}, {found.tensor}{list(found.index or ())}" if found else "NOTHING"
    lines = [
        f"Trained   {result.ref}: {result.parameters:,} parameters for {steps} steps; loss {loss}",
        f"Stored    {size(raw)} of gradients in {size(stored)} ({share(stored, raw)}); {checks}",
        f"Trained   {result.flipped_ref}: the same, but one of the gradients' {8 * raw:,} bits was flipped",
        f"Found     {location}: {'that very value' if found == result.flipped else 'NOT THE FLIPPED VALUE'}",
        f"Try       {command_line('diverge', result.ref, result.flipped_ref)}",
        f"Open      {result.report}",
    ]
    print_result(result, lines, as_json)
    return 0 if result.exact and result.verified and found == result.flipped else PROBLEM_FOUND
