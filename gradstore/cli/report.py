import click

from gradstore import report
from gradstore.cli.common import open_other, open_store, other_option, revision_or_default
from gradstore.cli.diverge import noise_option
from gradstore.cli.output import progress_bar


@click.command("report")
@click.argument("a", metavar="[REF]", required=False)
@click.argument("b", metavar="[REF]", required=False)
@click.option("-o", "--output", metavar="FILE", required=True, help="The page to write, such as run.html.")
@other_option
@noise_option
def command(a: str | None, b: str | None, output: str, other: str | None, noise: str | None) -> None:
    """Write an HTML report on one run, or on two runs and where they diverge.

    The report is a single file, and needs no network.
    """
    store = open_store()
    with progress_bar("Reading") as progress:
        report.write(
            store,
            revision_or_default(store, a),
            b,
            path=output,
            other=open_other(other),
            noise=noise,
            progress=progress,
        )
