import shlex
from dataclasses import asdict

import click

from gradstore.cli.common import PROBLEM_FOUND, json_option, open_store, progress_bar
from gradstore.cli.output import print_json, say, share, size
from gradstore.demo import run_demo


@click.command("demo")
@click.option("--steps", type=click.IntRange(1), default=40, show_default=True, help="How long to train.")
@json_option
@click.pass_obj
def command(folder: str, steps: int, as_json: bool) -> int:
    """Train a small network, store each step, and read it all back."""
    with progress_bar("Training") as progress:
        result = run_demo(open_store("a"), steps, progress)
    if as_json:
        print_json(asdict(result))
    else:
        raw, stored = result.raw_bytes, result.stored_bytes
        option = "" if folder == ".gradstore" else f" -s {shlex.quote(folder)}"
        loss = f"{result.first_loss:.2f} -> {result.last_loss:.2f}"
        say(f"Trained    {result.parameters:,} parameters for {steps} steps; loss {loss}")
        say(
            f"Stored     {size(raw)} of gradients in {size(stored)} ({share(stored, raw)}), saving {size(raw - stored)}"
        )
        say(f"Read back  {'every step, bit for bit' if result.exact else 'WRONG DATA'}")
        say(f"Verified   {'every block and digest' if result.verified else 'PROBLEMS FOUND'}")
        say(f"Try        gradstore{option} show {result.ref}@{steps // 2}")
    return 0 if result.exact and result.verified else PROBLEM_FOUND
