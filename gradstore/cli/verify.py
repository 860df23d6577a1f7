import click

import gradstore
from gradstore.cli.common import PROBLEM_FOUND, open_store, optional_revision
from gradstore.cli.output import json_option, print_result, progress_bar


@click.command("verify")
@optional_revision
@click.option("--deep", is_flag=True, help="Also decode every tensor and check its digest.")
@json_option
def command(revision: str | None, deep: bool, as_json: bool) -> int:
    """Check a history, or the whole store; exit 1 if there is a problem."""
    try:
        with progress_bar("Verifying") as progress:
            report = open_store().verify(revision, deep=deep, progress=progress)
    except gradstore.CorruptError as error:  # a store that is too damaged to open is a problem found, not a failure
        report = gradstore.VerifyReport([gradstore.Problem(str(error))], 0)
    partial = (f"partial history: the versions before {str(cid)[-8:]} are left out" for cid in report.boundary)
    expired = f" ({report.expired} expired)" if report.expired else ""
    summary = f"versions checked: {report.versions}{expired}; problems: {len(report.problems) or 'none'}"
    print_result(report, [*map(str, report.problems), *partial, summary], as_json, ok=report.ok)
    return 0 if report.ok else PROBLEM_FOUND
