"""Whole processes, from launch to exit."""

import os
import subprocess
import sys
from pathlib import Path
from statistics import median

from benchmarks.harness import Bar, timed

FIRST_PUT = """
import sys, numpy, gradstore
with gradstore.open(sys.argv[1]) as store:
    rng = numpy.random.default_rng(0)
    weight = rng.standard_normal((512, 512), "f4") * (rng.random((512, 512)) < 0.9) * (rng.random(512) < 0.9)
    store.put({"weight": weight + 0, "bias": rng.standard_normal(512, "f4")}, ref="run")
"""


def launch(*arguments: object, folder: Path | None = None, **environment: str) -> float:
    command = [sys.executable, *map(str, arguments)]
    return timed(
        subprocess.run, command, check=True, stdout=subprocess.DEVNULL, cwd=folder, env=os.environ | environment
    )[0]


def run(traces: Path, scratch: Path) -> list[Bar]:
    """The first put has an empty kernel cache, and zeros that make it compile every kernel that a root can need."""
    first = median(launch("-c", FIRST_PUT, scratch / str(n), NUMBA_CACHE_DIR=str(scratch / f"{n}k")) for n in range(3))
    launch("-m", "gradstore", "-s", "demo", "demo", folder=scratch)
    log = median(launch("-m", "gradstore", "-s", scratch / "demo", "log", "demo") for _ in range(11))
    return [
        Bar("`gradstore log` of 41 versions, s", log, at_most=0.5),
        Bar("First put ever, with compilation, s", first, at_most=10),
    ]
