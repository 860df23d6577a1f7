from typing import Any

import click

import gradstore
from gradstore.cli.common import PROBLEM_FOUND, open_store, optimizer_option
from gradstore.cli.output import json_option, print_result, progress_bar
from gradstore.cli.restore import is_torch_run


@click.command("audit")
@click.argument("revision", metavar="REF")
@click.option("--tolerance", type=float, default=0.0, help="The relative difference to accept as rounding.")
@click.option("--allow-edits", is_flag=True, help="Accept weights that were changed outside the optimizer.")
@optimizer_option
@json_option
def command(revision: str, as_json: bool, **options: Any) -> int:
    """Replay a recorded PyTorch run; exit 1 if a step does not match its record.

    This proves that the run is consistent, not that its gradients came from honest data.
    """
    store = open_store()
    if not is_torch_run(store, revision):
        raise gradstore.InvalidInputError(f"{revision} is not a PyTorch run; audit it in Python with its `update`")
    from gradstore.torch import audit

    with progress_bar("Replaying") as progress:
        report = audit(store, revision, progress=progress, **options)
    print_result(report, [report.message], as_json, ok=report.ok)
    return 0 if report.ok else PROBLEM_FOUND
