from importlib.util import find_spec
from typing import Any

import click

from gradstore.cli.common import PROBLEM_FOUND, command_line, open_store
from gradstore.cli.output import json_option, print_result, progress_bar
from gradstore.demo import run_demo
from gradstore.runtime.text import share, size

TAPED_STEPS = 10


@click.command("demo")
@click.option("--steps", type=click.IntRange(1), default=40, show_default=True, help="The number of training steps.")
@json_option
def command(steps: int, as_json: bool) -> int:
    """Tape a run and read it back; then find the one bit in which two runs differ, and write a report."""
    with progress_bar("Training") as progress:
        tape, lines = _tape_part(min(steps, TAPED_STEPS))
        result = run_demo(open_store("a"), steps=steps, progress=progress)
    raw, stored, found = result.raw_bytes, result.stored_bytes, result.found
    loss = f"{result.first_loss:.2f} -> {result.last_loss:.2f}"
    checks = "every step came back bit for bit" if result.exact and result.verified else "PROBLEMS FOUND"
    location = f"step {found.step}, {found.tensor}{list(found.index or ())}" if found else "NOTHING"
    lines += [
        f"Trained   {result.ref}: {result.parameters:,} parameters for {steps} steps; loss {loss}",
        f"Stored    {size(raw)} of gradients in {size(stored)} ({share(stored, raw)}); {checks}",
        f"Trained   {result.flipped_ref}: the same, but one of the gradients' {8 * raw:,} bits was flipped",
        f"Found     {location}: {'that very value' if found == result.flipped else 'NOT THE FLIPPED VALUE'}",
        f"Try       {command_line('diverge', result.ref, result.flipped_ref)}",
        f"Open      {result.report}",
    ]
    print_result(result, lines, as_json, tape=tape)
    is_right = result.exact and result.verified and found == result.flipped and (not tape or tape.exact)
    return 0 if is_right else PROBLEM_FOUND


def _tape_part(steps: int) -> tuple[Any, list[str]]:
    if not find_spec("torch"):
        return None, ["Skipped   the tape, which needs PyTorch"]
    from gradstore.torch.demo import run_tape_demo

    tape = run_tape_demo(steps)
    sizes = f"{size(tape.raw_bytes)} of gradients a step in {size(tape.stored_bytes)}"
    ratio, rebuilt = tape.raw_bytes // tape.stored_bytes, "every gradient, bit for bit" if tape.exact else "WRONG BITS"
    return tape, [
        f"Taped     a transformer of {tape.parameters:,} parameters: {sizes} (1/{ratio:,})",
        f"Rebuilt   {rebuilt}; a tape holds the batches, and is exact on this kind of machine",
    ]
