"""Run the benchmarks and print their results as Markdown."""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.harness import print_bars

DEFAULT = [
    "size",
    "speed",
    "lossy",
    "accuracy",
    "updates",
    "scale",
    "upkeep",
    "startup",
    "recording",
    "unattended",
    "tape",
    "analysis",
    "causes",
    "healthy",
    "transfer",
    "folders",
]
SECTIONS = [*DEFAULT, "gpu"]
"""Modules of this package. Each is imported only to be run, so that it needs none of the others' peers."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections", nargs="*", metavar="SECTION", help=f"some of {', '.join(SECTIONS)}; default: all but gpu"
    )
    parser.add_argument("--traces", type=Path, help="a folder of your own traces: NAME/0000.safetensors, ...")
    parser.add_argument("--work", type=Path, default=Path("build/bench"), help="where traces and stores are written")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()!r}")
    sections = arguments.sections or DEFAULT
    arguments.work.mkdir(parents=True, exist_ok=True)
    traces = arguments.traces or arguments.work / "traces"
    if not arguments.traces and {"size", "speed", "lossy", "transfer"} & set(sections):
        subprocess.run([sys.executable, "-m", "benchmarks.traces", traces], check=True)

    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    bars = []
    for name in sections:
        with tempfile.TemporaryDirectory(dir=arguments.work) as scratch:
            bars += import_module(f"benchmarks.{name}").run(traces, Path(scratch))
    print_bars(bars)


if __name__ == "__main__":
    main()
