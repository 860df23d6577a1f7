import click

import gradstore
from gradstore.cli.common import PROBLEM_FOUND, json_option, open_store, optional_revision, progress_bar
from gradstore.cli.output import print_json, say


@click.command("verify")
@optional_revision
@click.option("--deep", is_flag=True, help="Also decode every tensor and check its digest.")
@json_option
def command(revision: str | None, deep: bool, as_json: bool) -> int:
    """Check a history, or the whole store; exit 1 on a problem."""
    try:
        with progress_bar("Verifying") as progress:
            report = open_store().verify(revision, deep=deep, progress=progress)
    except gradstore.CorruptError as error:  # too damaged to open, which is a finding too
        report = gradstore.VerifyReport([gradstore.Problem(str(error))], 0)
    if as_json:
        problems = [
            {
                "message": p.message,
                "version": p.version and str(p.version),
                "step": p.step,
                "attachment": p.attachment,
                "tensor": p.tensor,
                "block": p.block and str(p.block),
            }
            for p in report.problems
        ]
        counts = {"versions": report.versions, "expired": report.expired}
        print_json({"ok": report.ok, **counts, "boundary": list(map(str, report.boundary)), "problems": problems})
    else:
        for problem in report.problems:
            say(str(problem))
        for version in report.boundary:
            say(f"partial history: what came before version {str(version)[-8:]} is left out")
        expired = f" ({report.expired} expired)" if report.expired else ""
        say(f"versions checked: {report.versions}{expired}; problems: {len(report.problems) or 'none'}")
    return 0 if report.ok else PROBLEM_FOUND
