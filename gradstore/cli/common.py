"""What the verbs share: exit codes, options, and finding their store and revision."""

import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

import click

import gradstore

PROBLEM_FOUND, WRONG_CALL, FAILED = 1, 2, 3

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
optional_revision = click.argument("revision", metavar="[REV]", required=False)
other_option = click.option("--other", metavar="STORE", help="The store that holds the second revision, if another.")
feedback_option = click.option(
    "--feedback", type=click.Choice(["ef21"]), help="Code the difference from the decoded parent."
)
names_option = click.option(
    "-n", "--name", "names", metavar="PATTERN", multiple=True, help="Only the tensors that match."
)


def open_store(mode: Literal["r", "a"] = "r") -> gradstore.Store:
    """The store that `-s` names; it closes when the verb ends."""
    context = click.get_current_context()
    return context.with_resource(gradstore.open(context.obj, mode))


def open_other(path: str | None) -> gradstore.Store | None:
    """The store that `--other` names."""
    return None if path is None else click.get_current_context().with_resource(gradstore.open(path, "r"))


def command_line(*words: str) -> str:
    """A call on the same store, to suggest to the user."""
    store = click.get_current_context().obj
    is_implied = store == (os.environ.get("GRADSTORE") or ".gradstore")
    return shlex.join(["gradstore", *(() if is_implied else ("-s", store)), *words])


def given_or_only(store: gradstore.Store, revision: str | None) -> str:
    """The revision that the user gave or, without one, the store's only ref or unnamed head."""
    if revision is not None:
        return revision
    choices = list(store.refs) or [str(head) for head in store.heads]
    if not choices:
        raise gradstore.NotFoundError(f"the store at {store.path} holds no version yet")
    if len(choices) > 1:
        raise gradstore.InvalidInputError(f"name a revision, such as {choices[0]}; `gradstore refs` lists them")
    return choices[0]


@contextmanager
def reading_input() -> Iterator[None]:
    """A damaged input file is a wrong call; only a damaged store is a failure."""
    try:
        yield
    except gradstore.CorruptError as error:
        raise click.ClickException(str(error)) from error


@contextmanager
def progress_bar(what: str) -> Iterator[Callable[[int, int], None]]:
    """A function of (done, total) that draws a bar on stderr, if that is a terminal. Until then the bar pulses."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    # Results printed meanwhile go above the bar on a terminal, and must stay on stdout in a pipe.
    shared = sys.stdout.isatty()
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=shared) as progress:
        task = progress.add_task(what, total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total or None)
