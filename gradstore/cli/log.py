from itertools import islice

import click

from gradstore.cli.common import given_or_only, json_option, open_store, optional_revision
from gradstore.cli.output import meta_text, print_json, table, version_fields


@click.command("log")
@optional_revision
@click.option("-n", "--limit", type=click.IntRange(0, 1 << 62), metavar="N", help="Only the newest N versions.")
@json_option
def command(revision: str | None, limit: int | None, as_json: bool) -> None:
    """List a version and its first parents, newest first."""
    store = open_store()
    versions = islice(store.log(given_or_only(store, revision)), limit)
    if as_json:
        print_json(list(map(version_fields, versions)))
    else:
        rows = ((version.step, str(version), meta_text(version.meta)) for version in versions)
        table(("step", "cid", "meta"), rows, left=(1, 2))
