"""What the sections share: values that can be made again from their ids, checks, and child processes."""

import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import gradstore
from gradstore.blocks.lmdb import pages
from gradstore.codecs import registry

ROOT = Path(__file__).parent.parent

_OPTIONS = {
    "lossless": ["", "level=max"],
    "cast": ["dtype=bfloat16", "dtype=float8_e4m3fn"],
    "quantize": ["bits=4"],
    "qsgd": ["levels=7"],
    "codebook": ["bins=8"],
    "topk": ["ratio=0.1"],
    "threshold": ["value=1.5"],
    "randomk": ["ratio=0.1"],
    "powersgd": ["rank=2"],
    "sketch": ["ratio=0.25"],
    "bounded": ["abs=0.01", "rel=0.01"],
    "adaptive": ["error=0.3"],
}
CODECS = [f"{name}:{options}".rstrip(":") for name in registry._BUILT_IN for options in _OPTIONS.get(name, [""])]
"""Every codec in the registry. One that needs an option which is not given above fails the run."""


def value_of(line: int, step: int, rows: int = 100) -> dict[str, np.ndarray]:
    """A frozen tensor, which is reused; one that drifts, which is coded against its base; and noise."""
    fixed, fresh = np.random.default_rng(line), np.random.default_rng([line, step])
    frozen, start, direction = fixed.standard_normal((3, 100, 200), np.float32)
    return {
        "frozen": frozen,
        "weights": start + direction * np.float32(step / 1000),
        "gradient": fresh.standard_normal((rows, 200), np.float32),
    }


def put(store: gradstore.Store, line: int, step: int, rows: int = 100, **options: Any) -> str:
    return str(store.put(value_of(line, step, rows), meta={"id": [line, step, rows]}, **options))


def is_same(got: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> bool:
    def describe(value: dict[str, np.ndarray]) -> list[Any]:
        return [(name, array.dtype, array.shape, array.tobytes()) for name, array in value.items()]

    return describe(got) == describe(expected)


def check_value(store: gradstore.Store, version: gradstore.Version) -> None:
    assert is_same(store.get(version), value_of(*version.meta["id"])), f"{version} came back wrong"


def check_sound(store: gradstore.Store, revision: str | None = None) -> None:
    problems = store.verify(revision, deep=True).problems
    assert not problems, "\n".join(map(str, problems))


def block_keys(folder: Path) -> set[bytes]:
    return {key for key, _ in pages.sizes(str(folder / "data.mdb")) if key.startswith(b"b")}


def warm_up(folder: Path) -> None:
    """Load the kernels once, for all the children that are forked."""
    with gradstore.open(folder / "warm") as store:
        for step in range(4):
            put(store, 0, step, ref="run")
        check_sound(store)


class Child:
    """A forked process that runs `work`, and is ended if that takes over `seconds`."""

    def __init__(self, work: Callable[[], Any], seconds: int = 120) -> None:
        ours, theirs = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                signal.alarm(seconds)
                with open(theirs, "wb") as pipe:
                    pickle.dump(work(), pipe)
            except BaseException:
                traceback.print_exc()
                sys.stderr.flush()
                os._exit(1)
            os._exit(0)
        os.close(theirs)
        self._pipe = ours

    def wait(self) -> tuple[int, Any]:
        """Its exit code, which is negative for a signal, and what `work` returned."""
        with open(self._pipe, "rb") as pipe:
            data = pipe.read()
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return code, None if code else pickle.loads(data)

    def result(self) -> Any:
        code, result = self.wait()
        assert not code, f"a child process ended with {code}"
        return result
