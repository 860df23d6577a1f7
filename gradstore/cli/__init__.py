"""The `gradstore` command: one file a verb, each a call to the public API."""

import sys
import traceback
import warnings
from collections.abc import Sequence
from importlib import import_module
from keyword import iskeyword
from typing import NoReturn

import click

import gradstore
from gradstore.cli.common import FAILED, WRONG_CALL
from gradstore.cli.output import printable
from gradstore.values.names import suggestion

_VERBS = (
    *("put", "get", "log", "show", "refs", "stats", "verify", "compare", "restore", "audit"),
    *("recompress", "drop", "expire", "gc", "compact", "rescue"),
    *("export", "import", "push", "pull"),
    *("diverge", "diff", "scan", "blame", "gather", "explain", "aggregate", "report", "demo"),
)
"""Each is a module with a `command`."""

_CALLERS_FAULT = (
    gradstore.NotFoundError,
    gradstore.InvalidInputError,
    gradstore.NoPayloadError,
    gradstore.ConflictError,
    gradstore.LimitError,
)


class _Verbs(click.Group):
    """Imports only the verb that is called, so that none pays for starting the others."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_VERBS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _VERBS:
            if not ctx.resilient_parsing:
                ctx.fail(f"there is no verb {cmd_name!r}{suggestion(cmd_name, _VERBS) or '; --help lists them'}")
            return None
        command: click.Command = import_module(f"{__name__}.{cmd_name}{'_' * iskeyword(cmd_name)}").command
        command.short_help = (command.help or "").partition("\n")[0]  # which is wrapped; the default is cut short
        return command


@click.group(
    cls=_Verbs,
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
    help="The store's folder or, to read in place, a remote's URL or a CAR file.",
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
    warnings.formatwarning = _one_line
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


def _one_line(message: object, *_: object, **__: object) -> str:
    return f"gradstore: warning: {printable(str(message))}\n"


def _fail(message: str, status: int) -> NoReturn:
    print(f"gradstore: {printable(message)}", file=sys.stderr)
    sys.exit(status)
