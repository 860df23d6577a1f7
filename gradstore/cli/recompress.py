from typing import Literal

import click

from gradstore.cli.common import feedback_option, json_option, progress_bar
from gradstore.cli.output import print_json, say, share, size
from gradstore.cli.retention import store_to_change


@click.command("recompress")
@click.argument("revision", metavar="REF")
@click.option("--to", metavar="NEWREF", required=True, help="A new ref, or one that an earlier call began.")
@click.option("-c", "--codec", default="lossless:level=max", show_default=True, help="Any that `put` takes.")
@feedback_option
@json_option
def command(revision: str, to: str, codec: str, feedback: Literal["ef21"] | None, as_json: bool) -> None:
    """Rewrite a history under another codec. The old one stays until you drop it."""
    store = store_to_change()
    with progress_bar("Recompressing") as progress:
        cid = store.recompress(revision, to, codec=codec, feedback=feedback, progress=progress)
    before, after = (store.stats(each).total.stored_bytes for each in (revision, to))
    if as_json:
        print_json({"ref": to, "cid": str(cid), "bytes_before": before, "bytes_after": after})
    else:
        say(f"{to} takes {size(after)}, {share(after, before)} of the {size(before)} of {revision}")
