"""Run the stress tests, and print what they saw. Any broken promise ends the run with an error."""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SECTIONS = ("model", "kills", "faults", "full", "crowd", "shrinking", "flips", "payloads", "fuzz", "tapes", "scaling")
SECTIONS += ("soak",)
CHECKS_BOUNDS = ("payloads", "fuzz")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m stress", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"some of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--quick", action="store_true", help="the short forms, which the tests run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--work", type=Path, default=Path("build/stress"), help="where stores are written")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()!r}")
    work = arguments.work.absolute()
    work.mkdir(parents=True, exist_ok=True)
    if arguments.here:
        return run_here(*arguments.sections, work, arguments.quick, arguments.seed)
    for name in arguments.sections or SECTIONS:
        options = ["--work", str(work), "--seed", str(arguments.seed), *["--quick"] * arguments.quick]
        environment = os.environ.copy()
        if name in CHECKS_BOUNDS and not arguments.quick:  # numba's cache does not tell such kernels from others
            environment |= {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(work / "checked-kernels")}
        if subprocess.run([sys.executable, "-m", "stress", name, "--here", *options], env=environment).returncode:
            sys.exit(f"{name} failed")
    return None


def run_here(name: str, work: Path, quick: bool, seed: int) -> None:
    start = time.monotonic()
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        figures = importlib.import_module(f"stress.{name}").run(Path(scratch), quick, seed)
    print(json.dumps({"section": name, "seconds": round(time.monotonic() - start), **figures}, indent=1), flush=True)


if __name__ == "__main__":
    main()
