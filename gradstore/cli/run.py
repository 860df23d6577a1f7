import atexit
import os
import re
import sys
import threading
from contextlib import ExitStack
from decimal import Decimal
from pathlib import Path
from typing import Any

import click

from gradstore.cli.common import names_option
from gradstore.cli.output import print_notice
from gradstore.cli.scripts import after_import, run_module, run_script, script_frames
from gradstore.history.refs import check_name
from gradstore.recording.options import Options
from gradstore.transfer.addresses import absolute

INTERRUPTED = 130


def _parse_size(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"(\d+\.?\d*(?:e\d\d?)?) ?(?:([kmgtp])(i?))?b?", text.lower().replace("_", ""))):
        raise click.BadParameter(f"{text!r} is not a size; write one such as 500MB, 1.5TB or 64GiB")
    number, prefix, is_binary = found.groups()
    return int(Decimal(number) * (1024 if is_binary else 1000) ** " kmgtp".index(prefix or " "))


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("-r", "--ref", metavar="REF", help="The run's name; by default the script's. A taken name gets a number.")
@click.option("--resume", is_flag=True, help="If the name is taken, continue that run from the script's checkpoint.")
@click.option(
    "-c", "--codec", metavar="CODEC", default="lossless", show_default=True, help="The gradients' codec, or tape."
)
@click.option(
    "--fallback", metavar="CODEC", default="lossless", help="With -c tape, the codec for what cannot be taped."
)
@click.option(
    "--snapshot-every", type=int, metavar="N", default=1000, show_default=True, help="Steps between snapshots."
)
@click.option(
    "--max-bytes",
    metavar="SIZE",
    callback=_parse_size,
    help="Thin old steps to keep the store within SIZE, as in 200GB.",
)
@click.option("--push-to", metavar="REMOTE", help="Push the run to this folder, bucket or IPFS node while it grows.")
@names_option
@click.option("--modules", is_flag=True, help="Also record digests of each module's output and gradient.")
@click.option("--no-inputs", is_flag=True, help="Do not record digests of the model's inputs.")
@click.option("-m", "--module", "is_module", is_flag=True, help="SCRIPT is a module, as in `python -m`.")
@click.argument("script")
@click.argument("arguments", metavar="[ARGS]...", nargs=-1, type=click.UNPROCESSED)
def command(
    script: str,
    arguments: tuple[str, ...],
    ref: str | None,
    is_module: bool,
    modules: bool,
    no_inputs: bool,
    **options: Any,
) -> int:
    """Run a PyTorch script unchanged, and record its training.

    The script keeps its arguments, output and exit code. For several ranks, use
    `torchrun ... -m gradstore run train.py`.
    """
    if not is_module and not os.path.exists(script := os.path.expanduser(script)):
        raise click.UsageError(f"there is no script {script!r}; to run a module, pass -m")
    ref = ref or (script.rpartition(".")[2] if is_module else "-".join(Path(script).resolve().stem.split()))
    check_name(ref)
    Options(**options)  # reports a wrong option before the script starts
    if options["push_to"] is not None:
        from gradstore.transfer.connect import connect

        options["push_to"] = absolute(options["push_to"])
        connect(options["push_to"], to_push=True).close()  # checks the address, and sends no request
    options |= {"modules": modules, "inputs": not no_inputs}
    store = os.path.abspath(os.path.expanduser(click.get_current_context().obj))  # the script may change directory
    process_id, recordings = os.getpid(), []

    def start_watching() -> None:
        from gradstore.torch.automatic import record_all

        recordings.append(watching.enter_context(record_all(store, ref, notify=print_notice, **options)))

    def report() -> None:
        if os.getpid() == process_id and not any(each.has_seen_training for each in recordings):
            print_notice(f"recorded nothing: no PyTorch optimizer took a step in the process of {script}")

    sys.argv[:] = [script, *arguments]
    try:
        with ExitStack() as watching:
            watching.callback(report)
            after_import("torch", start_watching)
            run_module(script) if is_module else run_script(script)
            if any(_may_train(each) for each in threading.enumerate()):
                watching = watching.pop_all()
                atexit.register(watching.close)  # Python first waits for those threads
    except (Exception, KeyboardInterrupt) as error:
        sys.excepthook(type(error), error.with_traceback(shown := script_frames(error.__traceback__)), shown)
        return INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _may_train(thread: threading.Thread) -> bool:
    return not (thread.daemon or thread is threading.current_thread() or thread.name.startswith("gradstore"))
