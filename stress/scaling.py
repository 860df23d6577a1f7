"""The time and memory of verify and gc, at 10,000 versions and at 100,000. Each runs in a process of its own."""

import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

import gradstore
from benchmarks.scale import status_bytes


def build(folder: Path, steps: int) -> None:
    """A tenth of it is then dropped, and half of the rest expires."""
    rng = np.random.default_rng(0)
    with gradstore.open(folder) as store:
        for step in range(steps):
            value = {f"layer{number}": row for number, row in enumerate(rng.random((4, 16), np.float32))}
            store.put(value, ref="junk" if step % 10 == 9 else "run", codec="raw")
        store.drop("junk")
        store.expire("run", keep_every=2)


def measure(folder: Path, operation: str) -> dict[str, float]:
    """The memory is the rise of the resident size, with the pages of the store that are mapped."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = status_bytes("VmRSS"), time.perf_counter()
    with gradstore.open(folder) as store:
        assert store.gc().blocks if operation == "gc" else store.verify(deep=operation == "deep verify").ok
    return {"s": time.perf_counter() - start, "MB": (status_bytes("VmHWM") - before) / 1e6}


def measure_all(folder: Path) -> dict[str, dict[str, float]]:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        return {name: pool.submit(measure, folder, name).result() for name in ("verify", "deep verify", "gc")}


def compare(small: dict[str, dict[str, float]], large: dict[str, dict[str, float]]) -> dict[str, str]:
    return {
        f"{name}, {unit}": f"{small[name][unit]:.3g} -> {figure:.3g}, x{figure / max(small[name][unit], 1e-9):.1f}"
        for name in large
        for unit, figure in large[name].items()
    }


def run(scratch: Path, quick: bool, seed: int) -> dict[str, Any]:
    size, found = 30 if quick else 10_000, []
    for each in (size, 10 * size):
        build(scratch / "store", each)
        found.append(measure_all(scratch / "store"))
        shutil.rmtree(scratch / "store")
    return {f"{size} to {10 * size} versions": compare(*found)}
