from dataclasses import asdict

import click

from gradstore import tensorlogic
from gradstore.analysis.scan import SPIKE_FACTOR, grouped
from gradstore.cli.common import (
    PROBLEM_FOUND,
    given_or_only,
    json_option,
    names_option,
    open_store,
    optional_revision,
    progress_bar,
)
from gradstore.cli.output import print_json, say, table
from gradstore.report.tables import FINDING_HEADER, finding_row


@click.command("scan")
@optional_revision
@names_option
@click.option(
    "--spike-factor", type=float, default=SPIKE_FACTOR, show_default=True, help="The least rise that is a spike."
)
@click.option("--all-overflows", is_flag=True, help="Also those that a GradScaler provokes by raising its scale.")
@json_option
def command(
    revision: str | None, names: tuple[str, ...], spike_factor: float, all_overflows: bool, as_json: bool
) -> int:
    """Find NaNs, spikes, vanished and frozen tensors; exit 1 if any.

    Findings of one step and kind share a row, led by the likeliest cause; --json lists each.
    """
    store = open_store()
    with progress_bar("Scanning") as progress:
        findings = tensorlogic.scan(
            store,
            given_or_only(store, revision),
            names=names or None,
            spike_factor=spike_factor,
            all_overflows=all_overflows,
            progress=progress,
        )
    if as_json:
        print_json(list(map(asdict, findings)))
    elif findings:
        table(FINDING_HEADER, map(finding_row, grouped(findings)), left=(0, 1, 2, 3))
    else:
        say("no findings")
    return PROBLEM_FOUND if findings else 0
