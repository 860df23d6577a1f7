import click

from gradstore.cli.common import json_option, open_store, progress_bar
from gradstore.cli.output import say, size
from gradstore.cli.retention import store_to_change
from gradstore.cli.transfer import depth_option, force_option, print_report, revisions_argument, to_option
from gradstore.runtime.text import counted


@click.command("pull")
@click.argument("remote")
@revisions_argument
@to_option
@depth_option
@force_option
@click.option("--repair", is_flag=True, help="Only replace this store's damaged and missing blocks.")
@json_option
def command(
    remote: str, revisions: tuple[str, ...], to: str | None, depth: int | None, force: bool, repair: bool, as_json: bool
) -> None:
    """Fetch refs, by default all, from a remote, a CAR file or another store.

    REMOTE is whatever `push` takes, a CAR file, or ipfs://CID.
    """
    store = store_to_change() if repair else open_store("a")
    with progress_bar("Repairing" if repair else "Pulling") as progress:
        report = store.pull(
            remote, revisions or None, to=to, depth=depth, force=force, repair=repair, progress=progress
        )
    if as_json or not repair:
        print_report(report, "pulled", as_json)
    elif report.blocks:
        say(f"repaired {counted(report.blocks, 'block')}, {size(report.moved_bytes)}")
    else:
        say("no block is damaged or missing")
