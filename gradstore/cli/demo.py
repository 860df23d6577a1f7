from dataclasses import asdict

import click

from gradstore.cli.common import PROBLEM_FOUND, command_line, json_option, open_store, progress_bar
from gradstore.cli.output import print_json, say, share, size
from gradstore.demo import run_demo


@click.command("demo")
@click.option("--steps", type=click.IntRange(1), default=40, show_default=True, help="How long to train.")
@json_option
def command(steps: int, as_json: bool) -> int:
    """Find one flipped bit between two runs, and write a report."""
    with progress_bar("Training") as progress:
        result = run_demo(open_store("a"), steps=steps, progress=progress)
    if as_json:
        print_json(asdict(result))
    else:
        raw, stored, found = result.raw_bytes, result.stored_bytes, result.found
        loss = f"{result.first_loss:.2f} -> {result.last_loss:.2f}"
        checks = "every step came back bit for bit" if result.exact and result.verified else "PROBLEMS FOUND"
        place = f"step {found.step}, {found.tensor}{list(found.index or ())}" if found else "NOTHING"
        say(f"Trained   {result.ref}: {result.parameters:,} parameters for {steps} steps; loss {loss}")
        say(f"Stored    {size(raw)} of gradients in {size(stored)} ({share(stored, raw)}); {checks}")
        say(f"Trained   {result.flipped_ref}: the same, but one of the gradients' {8 * raw:,} bits was flipped")
        say(f"Found     {place}: {'that very value' if found == result.flipped else 'NOT THE FLIPPED ONE'}")
        say(f"Try       {command_line('diverge', result.ref, result.flipped_ref)}")
        say(f"Open      {result.report}")
    return 0 if result.exact and result.verified and result.found == result.flipped else PROBLEM_FOUND
