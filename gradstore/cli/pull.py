from typing import Any

import click

from gradstore.cli.common import depth_option, force_option, open_existing, open_store, revisions_argument, to_option
from gradstore.cli.output import json_option, print_result, progress_bar, transfer_lines
from gradstore.runtime.text import counted, size


@click.command("pull")
@click.argument("remote")
@revisions_argument
@to_option
@depth_option
@force_option
@click.option("--repair", is_flag=True, help="Only replace this store's damaged and missing blocks.")
@json_option
def command(repair: bool, as_json: bool, **options: Any) -> None:
    """Fetch refs, by default all, from a remote, a CAR file or another store.

    REMOTE is any address that `push` accepts, a CAR file, or ipfs://CID.
    """
    store = open_existing() if repair else open_store("a")
    with progress_bar("Repairing" if repair else "Pulling") as progress:
        report = store.pull(repair=repair, progress=progress, **options)
    repaired = f"repaired {counted(report.blocks, 'block')}, {size(report.moved_bytes)}"
    repair_lines = [repaired if report.blocks else "no block is damaged or missing"]
    print_result(report, repair_lines if repair else transfer_lines(report, "pulled"), as_json)
