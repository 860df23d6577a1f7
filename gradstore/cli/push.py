import click

from gradstore.cli.common import json_option, open_store, progress_bar
from gradstore.cli.output import say
from gradstore.cli.transfer import force_option, print_report, revisions_argument, to_option


@click.command("push")
@click.argument("remote")
@revisions_argument
@to_option
@force_option
@json_option
def command(remote: str, revisions: tuple[str, ...], to: str | None, force: bool, as_json: bool) -> None:
    """Send refs, by default all, to a folder, a bucket or IPFS.

    REMOTE is a folder, s3://BUCKET/PATH, gs://..., az://..., ipfs:// or ipfs+http://HOST:PORT.
    """
    store = open_store()
    with progress_bar("Pushing") as progress:
        report = store.push(remote, revisions or None, to=to, force=force, progress=progress)
    print_report(report, "pushed", as_json)
    for name, root in () if as_json else zip(report.refs, report.roots, strict=False):
        say(f"{name} is pinned as ipfs://{root}")
