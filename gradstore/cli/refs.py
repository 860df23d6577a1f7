import click
from multiformats import CID

import gradstore
from gradstore.cli.common import open_store
from gradstore.cli.output import json_option, print_result, table_lines


@click.command("refs")
@json_option
def command(as_json: bool) -> None:
    """List the refs and the unnamed heads."""
    store = open_store()
    heads = [(name, _step(store, cid), cid) for name, cid in [*store.refs.items(), *((None, c) for c in store.heads)]]
    header = ("ref", "step", "cid")
    rows = ((name or "(unnamed)", "unreadable" if step is None else step, cid) for name, step, cid in heads)
    print_result([dict(zip(header, head, strict=True)) for head in heads], table_lines(header, rows, (0, 2)), as_json)


def _step(store: gradstore.Store, cid: CID) -> int | None:
    """None for a damaged version. Its ref must still be listed, so that the user can drop it."""
    try:
        return next(store.log(cid)).step
    except (gradstore.CorruptError, gradstore.NotFoundError):
        return None
