"""What the verbs that change an existing store share."""

import click

import gradstore
from gradstore.cli.common import open_store

dry_run_option = click.option("-n", "--dry-run", is_flag=True, help="Change nothing, and say what would be freed.")


def store_to_change(dry_run: bool = False) -> gradstore.Store:
    """The store that `-s` names, which must exist already."""
    store = open_store()
    return store if dry_run else open_store("a")
