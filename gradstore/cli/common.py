"""Exit codes, options that several verbs take, and access to the store that `-s` names."""

import os
import pkgutil
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

import gradstore
from gradstore.blocks.lmdb.local import LocalDatabase
from gradstore.store import Mode, context_of

PROBLEM_FOUND, WRONG_CALL, FAILED = 1, 2, 3


def empty_to_none(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> Any:
    """A click callback. A repeatable parameter that was not given becomes None, which the API takes to mean "all"."""
    return values or None


optional_revision = click.argument("revision", metavar="[REV]", required=False)
revisions_argument = click.argument("revisions", metavar="[REV]...", nargs=-1, callback=empty_to_none)
attachment_option = click.option("-a", "--attachment", metavar="NAME", help="Use this attachment instead of the value.")
dry_run_option = click.option("-n", "--dry-run", is_flag=True, help="Change nothing, and print what would be freed.")
force_option = click.option("-f", "--force", is_flag=True, help="Move the ref even if its history has diverged.")
other_option = click.option("--other", metavar="STORE", help="Read the second revision from this store.")
to_option = click.option("--to", metavar="NAME", help="The ref's name on the receiving side.")
depth_option = click.option(
    "--depth", type=click.IntRange(1), metavar="N", help="Only the newest N versions, with the bases that they need."
)
feedback_option = click.option(
    "--feedback", type=click.Choice(["ef21"]), help="Error feedback: encode the difference from the decoded parent."
)
names_option = click.option(
    "-n", "--name", "names", metavar="PATTERN", multiple=True, callback=empty_to_none, help="Only matching tensors."
)


def _import_classes(context: click.Context, parameter: click.Parameter, names: tuple[str, ...]) -> list[Any] | None:
    classes = []
    for name in names:
        sys.path.append(os.getcwd())  # for a class beside the training script
        try:
            classes.append(found := pkgutil.resolve_name(name))
        except (ImportError, AttributeError, ValueError) as error:
            raise click.BadParameter(f"cannot import {name!r}: {error}") from error
        if not callable(found):
            raise click.BadParameter(f"{name!r} is not a class; name one such as torchao.optim.AdamW8bit")
    return classes or None


optimizer_option = click.option(
    "--optimizer",
    metavar="PACKAGE.CLASS",
    multiple=True,
    callback=_import_classes,
    help="Import this optimizer from outside torch.optim for the replay. Repeat it for several.",
)


def _open(path: str, mode: Mode) -> gradstore.Store:
    context = click.get_current_context()
    given = context.find_root().params
    store = gradstore.open(path, mode, trust_tapes=given.get("trust_tapes", False), optimizer=given.get("optimizer"))
    return context.with_resource(store)


def open_store(mode: Mode = "r") -> gradstore.Store:
    """Open the store that `-s` names, until the verb ends. Mode "a" creates a missing store."""
    return _open(click.get_current_context().obj, mode)


def open_existing(dry_run: bool = False) -> gradstore.Store:
    """Open the store for writing, or read-only for a dry run, but never create it."""
    return open_store("r" if dry_run else "r+")


def is_remote(store: gradstore.Store) -> bool:
    return not isinstance(context_of(store).database, LocalDatabase)


def open_other(path: str | None) -> gradstore.Store | None:
    """Open the store that `--other` names, if any, until the verb ends."""
    return None if path is None else _open(path, "r")


def command_line(*words: str) -> str:
    """A command to suggest to the user, with `-s` if the current store needs it."""
    store = click.get_current_context().obj
    is_default = store == (os.environ.get("GRADSTORE") or ".gradstore")
    trust = ["--trust-tapes"] * click.get_current_context().find_root().params.get("trust_tapes", False)
    return shlex.join(["gradstore", *(() if is_default else ("-s", store)), *trust, *words])


def revision_or_default(store: gradstore.Store, revision: str | None) -> str:
    """The default is the store's only ref or, in a store without refs, its only unnamed head."""
    if revision is not None:
        return revision
    choices = list(store.refs) or [str(head) for head in store.heads]
    if not choices:
        raise gradstore.NotFoundError(f"the store at {store.path} holds no version yet")
    if len(choices) > 1:
        raise gradstore.InvalidInputError(f"name a revision, such as {choices[0]}; `gradstore refs` lists the choices")
    return choices[0]


@contextmanager
def reading_input(damage: type[Exception] = gradstore.CorruptError) -> Iterator[None]:
    """Make a damaged input file exit with WRONG_CALL. FAILED is for a damaged store."""
    try:
        yield
    except damage as error:
        raise click.ClickException(str(error)) from error
