"""The `gradstore` command: one file a verb, each a call to the public API."""

import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

import click

import gradstore
from gradstore.cli import (
    aggregate,
    audit,
    demo,
    diff,
    diverge,
    explain,
    get,
    log,
    put,
    refs,
    report,
    restore,
    scan,
    show,
    stats,
    verify,
)
from gradstore.cli.common import FAILED, WRONG_CALL
from gradstore.cli.output import printable

_VERBS = (
    aggregate,
    audit,
    demo,
    diff,
    diverge,
    explain,
    get,
    log,
    put,
    refs,
    report,
    restore,
    scan,
    show,
    stats,
    verify,
)

_CALLERS_FAULT = (
    gradstore.NotFoundError,
    gradstore.InvalidInputError,
    gradstore.NoPayloadError,
    gradstore.ConflictError,
    gradstore.LimitError,
)


@click.group(
    commands=[verb.command for verb in _VERBS],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.option(
    "-s",
    "--store",
    envvar="GRADSTORE",
    default=".gradstore",
    show_default=True,
    show_envvar=True,
    metavar="STORE",
    help="The store's folder.",
)
@click.version_option(gradstore.__version__, prog_name="gradstore")
@click.pass_context
def gradstore_command(context: click.Context, store: str) -> None:
    """Keep every step of a training run, exact to the bit.

    A revision (REV) is a CID or its last 8 or more characters, a ref, REV~N (N parents back) or REV@STEP.
    """
    context.obj = store


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Exit 0: fine; 1: a difference or problem was found; 2: a wrong call or input; 3: anything else."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        sys.exit(gradstore_command.main(arguments, "gradstore", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(WRONG_CALL)
    except click.ClickException as error:
        _fail(error.format_message(), WRONG_CALL)
    except click.Abort:
        _fail("interrupted", FAILED)
    except gradstore.GradStoreError as error:
        _fail(str(error), WRONG_CALL if isinstance(error, _CALLERS_FAULT) else FAILED)
    except (OSError, MemoryError) as error:
        _fail(str(error) or "out of memory", FAILED)
    except Exception:  # not the user's mistake but ours, and a report needs the traceback
        traceback.print_exc()
        sys.exit(FAILED)


def _fail(message: str, status: int) -> NoReturn:
    print(f"gradstore: {printable(message)}", file=sys.stderr)
    sys.exit(status)
