from typing import Any

import click

from gradstore.analysis.scan import SPIKE_FACTOR, group_findings, scan
from gradstore.cli.common import PROBLEM_FOUND, names_option, open_store, optional_revision, revision_or_default
from gradstore.cli.output import json_option, print_result, progress_bar, table_lines
from gradstore.report.tables import FINDING_HEADER, finding_row


@click.command("scan")
@optional_revision
@names_option
@click.option("--spike-factor", default=SPIKE_FACTOR, show_default=True, help="The ratio to the median for a spike.")
@click.option("--all-overflows", is_flag=True, help="Also report the overflows that a GradScaler causes on purpose.")
@json_option
def command(revision: str | None, as_json: bool, **options: Any) -> int:
    """Find NaNs, spikes, vanished and frozen tensors; exit 1 if there are any.

    Findings of the same step and kind share a row, which names the likeliest cause. --json lists every finding.
    """
    store = open_store()
    with progress_bar("Scanning") as progress:
        findings = scan(store, revision_or_default(store, revision), progress=progress, **options)
    table = table_lines(FINDING_HEADER, map(finding_row, group_findings(findings)), left=(0, 1, 2, 3))
    print_result(findings, table if findings else ["no findings"], as_json)
    return PROBLEM_FOUND if findings else 0
