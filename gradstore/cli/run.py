import os
import runpy
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

import click

from gradstore.cli.common import names_option
from gradstore.cli.output import print_notice
from gradstore.history.refs import check_name
from gradstore.recording.options import Options

INTERRUPTED = 130


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("-r", "--ref", metavar="REF", help="The run's name; by default the script's. A taken name gets a number.")
@click.option(
    "-c", "--codec", metavar="CODEC", default="lossless", show_default=True, help="The gradients' codec, or tape."
)
@click.option(
    "--fallback", metavar="CODEC", default="lossless", help="With -c tape, the codec for what cannot be taped."
)
@click.option(
    "--snapshot-every", type=int, metavar="N", default=1000, show_default=True, help="Steps between snapshots."
)
@names_option
@click.option("-m", "--module", "is_module", is_flag=True, help="SCRIPT is a module, as in `python -m`.")
@click.argument("script")
@click.argument("arguments", metavar="[ARGS]...", nargs=-1, type=click.UNPROCESSED)
def command(script: str, arguments: tuple[str, ...], ref: str | None, is_module: bool, **options: Any) -> int:
    """Run a PyTorch script unchanged, and record its training.

    The script keeps its arguments, output and exit code. For several ranks, use
    `torchrun ... -m gradstore run train.py`.
    """
    if not is_module and not os.path.exists(script := os.path.expanduser(script)):
        raise click.UsageError(f"there is no script {script!r}; to run a module, pass -m")
    ref = ref or (script.rpartition(".")[2] if is_module else "-".join(Path(script).resolve().stem.split()))
    check_name(ref)
    Options(**options)  # reports a wrong option before the script starts
    store = os.path.abspath(os.path.expanduser(click.get_current_context().obj))  # the script may change directory
    process_id, recordings = os.getpid(), []

    def start_watching() -> None:
        from gradstore.torch.automatic import record_all

        recordings.append(watching.enter_context(record_all(store, ref, notify=print_notice, **options)))

    sys.argv[:] = [script, *arguments]
    try:
        with ExitStack() as watching:
            _after_import("torch", start_watching)
            _run_module(script) if is_module else _run_script(script)
    except (Exception, KeyboardInterrupt) as error:
        sys.excepthook(type(error), error.with_traceback(shown := _script_frames(error.__traceback__)), shown)
        return INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    finally:
        if os.getpid() == process_id and not any(each.has_seen_training for each in recordings):
            print_notice(f"recorded nothing: no PyTorch optimizer took a step in the process of {script}")
    return 0


def _run_module(name: str) -> None:
    sys.path[:1] = [os.getcwd()]
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _run_script(script: str) -> None:
    """`runpy.run_path` would make `__file__` relative, and drop the module before the script's exit handlers run."""
    path = os.path.abspath(script)
    if os.path.isdir(path):
        runpy.run_path(script, run_name="__main__")
        return
    sys.path[:1] = [os.path.dirname(os.path.realpath(path))]
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__, main.__loader__ = path, SourceFileLoader("__main__", path)
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))


def _script_frames(frames: TracebackType | None) -> TracebackType | None:
    """A traceback without the frames that started the script."""
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, runpy.__name__):
        frames = frames.tb_next
    return frames


def _after_import(name: str, callback: Callable[[], None]) -> None:
    """Wait for the script to import a package itself, since it may first set variables such as OMP_NUM_THREADS."""

    class Finder:
        is_searching = False

        def find_spec(self, wanted: str, _path: Sequence[str] | None, _target: object = None) -> ModuleSpec | None:
            if wanted != name or self.is_searching:
                return None
            self.is_searching = True
            try:
                spec = find_spec(name)
            finally:
                self.is_searching = False
            if spec and (loader := spec.loader):
                execute = loader.exec_module

                def exec_module(module: ModuleType) -> None:
                    del loader.exec_module
                    execute(module)
                    sys.meta_path.remove(self)
                    callback()

                loader.exec_module = exec_module  # type: ignore[method-assign]
            return spec

    callback() if name in sys.modules else sys.meta_path.insert(0, Finder())
