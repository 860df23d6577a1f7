import click
from multiformats import CID

import gradstore
from gradstore.cli.common import json_option, open_store
from gradstore.cli.output import print_json, table


@click.command("refs")
@json_option
def command(as_json: bool) -> None:
    """List the refs and the unnamed heads."""
    store = open_store()
    tips = [
        (name, _step(store, cid), str(cid)) for name, cid in [*store.refs.items(), *((None, c) for c in store.heads)]
    ]
    if as_json:
        print_json([{"ref": name, "step": step, "cid": cid} for name, step, cid in tips])
    else:
        rows = ((name or "(unnamed)", "unreadable" if step is None else step, cid) for name, step, cid in tips)
        table(("ref", "step", "cid"), rows, (0, 2))


def _step(store: gradstore.Store, cid: CID) -> int | None:
    """One whose version is damaged must be listed too, or it could not be dropped."""
    try:
        return next(store.log(cid)).step
    except (gradstore.CorruptError, gradstore.NotFoundError):
        return None
