"""The `gradstore` command. Each verb is a module of this package that defines a click `command`."""

import sys
import traceback
import warnings
from collections.abc import Sequence
from importlib import import_module
from keyword import iskeyword
from typing import NoReturn

import click

import gradstore
from gradstore.cli.common import FAILED, WRONG_CALL, optimizer_option
from gradstore.cli.output import print_notice
from gradstore.errors import ConflictError, InvalidInputError, LimitError, NoPayloadError, NotFoundError
from gradstore.values.names import suggestion

_VERBS = (
    *("put", "get", "log", "show", "refs", "stats", "verify", "compare", "run", "restore", "audit"),
    *("recompress", "drop", "expire", "gc", "compact", "rescue"),
    *("export", "import", "push", "pull"),
    *("diverge", "diff", "scan", "blame", "gather", "explain", "aggregate", "report", "tensorboard", "demo"),
)


class _LazyGroup(click.Group):
    """Imports only the verb that is called, to keep startup fast."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_VERBS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _VERBS:
            if not ctx.resilient_parsing:
                ctx.fail(f"there is no verb {cmd_name!r}{suggestion(cmd_name, _VERBS) or '; --help lists the verbs'}")
            return None
        command: click.Command = import_module(f"{__name__}.{cmd_name}{'_' * iskeyword(cmd_name)}").command
        command.short_help = (command.help or "").partition("\n")[0]  # click truncates the help that it derives itself
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "-s",
    "--store",
    envvar="GRADSTORE",
    default=".gradstore",
    show_default=True,
    show_envvar=True,
    metavar="STORE",
    help="The store's folder. Verbs that read also take a remote or a CAR file; drop, expire and gc take a remote.",
)
@click.option("--trust-tapes", is_flag=True, help="Rebuild taped steps, which runs the operators that they list.")
@optimizer_option
@click.version_option(gradstore.__version__, prog_name="gradstore")
@click.pass_context
def gradstore_command(context: click.Context, /, store: str, **_store_options: object) -> None:
    """Keep every step of a training run, exact to the bit.

    A revision (REV) is a CID or its last 8 or more characters, a ref, REV~N (N parents back) or REV@STEP.
    """
    context.obj = store
    if context.invoked_subcommand != "run":  # a script keeps its own streams and warnings
        for stream in (sys.stdout, sys.stderr):
            if hasattr(stream, "reconfigure"):
                stream.reconfigure(errors="backslashreplace")
        warnings.showwarning = lambda message, *_, **__: print_notice(f"warning: {message}")


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command, and exit with 0 or one of the exit codes in `common.py`."""
    try:
        sys.exit(gradstore_command.main(arguments, "gradstore", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(WRONG_CALL)
    except click.ClickException as error:
        _fail(error.format_message(), WRONG_CALL)
    except click.Abort:
        _fail("interrupted", FAILED)
    except (NotFoundError, InvalidInputError, NoPayloadError, ConflictError, LimitError) as error:
        _fail(str(error), WRONG_CALL)
    except (gradstore.GradStoreError, OSError, MemoryError) as error:
        _fail(str(error) or "out of memory", FAILED)
    except Exception:  # a bug in gradstore; a bug report needs the traceback
        traceback.print_exc()
        sys.exit(FAILED)


def _fail(message: str, status: int) -> NoReturn:
    print_notice(message)
    sys.exit(status)
