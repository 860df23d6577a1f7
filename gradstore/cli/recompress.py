from typing import Any

import click

from gradstore.cli.common import feedback_option, open_existing
from gradstore.cli.output import json_option, print_result, progress_bar
from gradstore.runtime.text import share, size


@click.command("recompress")
@click.argument("revision", metavar="REF")
@click.option("--to", metavar="NEWREF", required=True, help="A new ref, or the ref of an earlier call to continue.")
@click.option("-c", "--codec", default="lossless:level=max", show_default=True, help="Any codec that `put` accepts.")
@feedback_option
@json_option
def command(revision: str, to: str, as_json: bool, **options: Any) -> None:
    """Copy a history with another codec. The original stays until you drop it."""
    store = open_existing()
    with progress_bar("Recompressing") as progress:
        cid = store.recompress(revision, to, progress=progress, **options)
    before, after = (store.stats(each).total.stored_bytes for each in (revision, to))
    line = f"{to} takes {size(after)}, {share(after, before)} of the {size(before)} of {revision}"
    print_result({"ref": to, "cid": cid, "bytes_before": before, "bytes_after": after}, [line], as_json)
