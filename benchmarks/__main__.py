"""Run the benchmarks and print their results as Markdown."""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import accuracy, analysis, healthy, lossy, recording, scale, size, speed, startup, transfer
from benchmarks.harness import print_bars

SECTIONS = {
    "size": size,
    "speed": speed,
    "lossy": lossy,
    "accuracy": accuracy,
    "scale": scale,
    "startup": startup,
    "recording": recording,
    "analysis": analysis,
    "healthy": healthy,
    "transfer": transfer,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"some of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--traces", type=Path, help="a folder of your own traces: NAME/0000.safetensors, ...")
    parser.add_argument("--work", type=Path, default=Path("build/bench"), help="where traces and stores are written")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()!r}")
    sections = arguments.sections or list(SECTIONS)
    arguments.work.mkdir(parents=True, exist_ok=True)
    traces = arguments.traces or arguments.work / "traces"
    if not arguments.traces and {"size", "speed", "lossy", "transfer"} & set(sections):
        subprocess.run([sys.executable, "-m", "benchmarks.traces", traces], check=True)

    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    bars = []
    for name in sections:
        with tempfile.TemporaryDirectory(dir=arguments.work) as scratch:
            bars += SECTIONS[name].run(traces, Path(scratch))
    print_bars(bars)


if __name__ == "__main__":
    main()
