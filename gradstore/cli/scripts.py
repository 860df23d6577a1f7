"""Run a script or module in this process as `python` would, for `gradstore run`."""

import os
import runpy
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, TracebackType


def run_module(name: str) -> None:
    sys.path[:1] = [os.getcwd()]
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def run_script(script: str) -> None:
    """`runpy.run_path` would make `__file__` relative, and drop the module before the script's exit handlers run."""
    path = os.path.abspath(script)
    if os.path.isdir(path):
        runpy.run_path(script, run_name="__main__")
        return
    sys.path[:1] = [os.path.dirname(os.path.realpath(path))]
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__, main.__loader__ = path, SourceFileLoader("__main__", path)
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))


def script_frames(frames: TracebackType | None) -> TracebackType | None:
    """A traceback without the frames that started the script."""
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, f"{__package__}.run", runpy.__name__):
        frames = frames.tb_next
    return frames


def after_import(name: str, callback: Callable[[], None]) -> None:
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
