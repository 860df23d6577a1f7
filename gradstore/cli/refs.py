import click

from gradstore.cli.common import json_option, open_store
from gradstore.cli.output import print_json, table


@click.command("refs")
@json_option
def command(as_json: bool) -> None:
    """List the refs and the unnamed heads."""
    store = open_store()
    tips = [(name, next(store.log(cid))) for name, cid in [*store.refs.items(), *((None, cid) for cid in store.heads)]]
    if as_json:
        print_json([{"ref": name, "step": version.step, "cid": str(version)} for name, version in tips])
    else:
        table(("ref", "step", "cid"), ((name or "(unnamed)", version.step, version) for name, version in tips), (0, 2))
