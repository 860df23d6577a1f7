import click

from gradstore import report
from gradstore.cli.common import given_or_only, open_other, open_store, other_option, progress_bar


@click.command("report")
@click.argument("a", metavar="[REF]", required=False)
@click.argument("b", metavar="[REF]", required=False)
@click.option("-o", "--output", metavar="FILE", required=True, help="The page to write, such as run.html.")
@other_option
def command(a: str | None, b: str | None, output: str, other: str | None) -> None:
    """Write a page about one run, or about two and where they part.

    The page is one file, and needs no network.
    """
    store = open_store()
    with progress_bar("Reading") as progress:
        report.write(store, given_or_only(store, a), b, path=output, other=open_other(other), progress=progress)
