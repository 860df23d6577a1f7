from typing import Any

import click

from gradstore.cli.common import force_option, open_store, revisions_argument, to_option
from gradstore.cli.output import json_option, print_result, progress_bar, transfer_lines


@click.command("push")
@click.argument("remote")
@revisions_argument
@to_option
@force_option
@json_option
def command(as_json: bool, **options: Any) -> None:
    """Send refs, by default all, to a folder, a bucket or IPFS.

    REMOTE is a folder, s3://BUCKET/PATH, gs://..., az://..., ipfs:// or ipfs+http://HOST:PORT.
    """
    with progress_bar("Pushing") as progress:
        report = open_store().push(progress=progress, **options)
    pins = [f"{name} is pinned as ipfs://{root}" for name, root in zip(report.refs, report.roots, strict=False)]
    print_result(report, transfer_lines(report, "pushed") + pins, as_json)
