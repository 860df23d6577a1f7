from dataclasses import asdict

import click

import gradstore
from gradstore.cli.common import PROBLEM_FOUND, json_option, open_store, progress_bar
from gradstore.cli.output import print_json, say
from gradstore.cli.recorded import is_torch_run


@click.command("audit")
@click.argument("revision", metavar="REF")
@click.option("--tolerance", type=float, default=0.0, help="The relative difference to put down to rounding.")
@click.option("--allow-edits", is_flag=True, help="Accept weights that were changed outside the optimizer.")
@json_option
def command(revision: str, tolerance: float, allow_edits: bool, as_json: bool) -> int:
    """Replay a recorded PyTorch run; exit 1 if a step does not follow.

    This proves that the run is consistent, not that its gradients came from honest data.
    """
    store = open_store()
    if not is_torch_run(store, revision):
        raise gradstore.InvalidInputError(f"{revision} is no PyTorch run; audit it in Python, with its update function")
    from gradstore.torch import audit

    with progress_bar("Replaying") as progress:
        report = audit(store, revision, tolerance=tolerance, allow_edits=allow_edits, progress=progress)
    if as_json:
        print_json({"ok": report.ok} | asdict(report))
    else:
        say(report.message)
    return 0 if report.ok else PROBLEM_FOUND
