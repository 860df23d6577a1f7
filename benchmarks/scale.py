"""Long histories, many tensors and large tensors."""

import shutil
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import numpy as np

import gradstore
from benchmarks.harness import Bar, Step, folder_bytes, print_table, timed

WINDOW = 64  # four whole chains of bases
LARGE_SHAPE = (32768, 16384)


def drifting(seed: int) -> Iterator[Step]:
    """Weights that are coded against their bases, beside a gradient that is not."""
    rng = np.random.default_rng(seed)
    weights = rng.standard_normal((64, 128), np.float32)
    while True:
        weights = weights + 1e-3 * rng.standard_normal(weights.shape, np.float32)
        yield {"weights": weights, "gradient": rng.standard_normal(weights.shape, np.float32)}


def cold_get(folder: Path, revision: str) -> Step:
    with gradstore.open(folder, "r") as store:
        return store.get(revision)


def long_history(scratch: Path) -> list[Bar]:
    """Two stores, at versions 100 and 10,000, take turns."""
    lengths = (100, 10_000)
    runs = {length: (gradstore.open(scratch / str(length)), drifting(length)) for length in lengths}
    puts, gets = ({length: [] for length in lengths} for _ in range(2))
    for length, (store, steps) in runs.items():
        for step in islice(steps, length - WINDOW // 2):
            store.put(step, ref="run")
    for _ in range(WINDOW):
        for length, (store, steps) in runs.items():
            puts[length].append(timed(store.put, next(steps), ref="run")[0])
    for store, _ in runs.values():
        store.close()
    for offset in range(-WINDOW // 2, WINDOW // 2):
        for length in lengths:
            gets[length].append(timed(cold_get, scratch / str(length), f"run@{length + offset}")[0])
    rows = ([f"{n:,}", f"{median(puts[n]) * 1e3:.2f}", f"{median(gets[n]) * 1e3:.2f}"] for n in lengths)
    print_table("A long history of 64 KiB steps", ("Near version", "Put, ms", "Cold get by step, ms"), rows)
    return [
        Bar("Put at version 10,000 / near 100", median(puts[10_000]) / median(puts[100]), at_most=1.5),
        Bar("Cold get at version 10,000 / near 100", median(gets[10_000]) / median(gets[100]), at_most=2),
    ]


def fingerprints(scratch: Path, steps: int = 200, tensors: int = 300) -> list[Bar]:
    rng = np.random.default_rng(0)
    with gradstore.open(scratch / "fingerprints") as store:
        for _ in range(steps):
            step = {f"model.layers.{n}.mlp.weight": rng.standard_normal((32, 32), np.float32) for n in range(tensors)}
            store.put(step, ref="run", codec="fingerprint", meta={"loss": rng.random()})
    each = folder_bytes(scratch / "fingerprints") / steps / tensors
    return [Bar("Fingerprint, bytes a tensor on disk", each, at_most=100)]


def many_tensors(scratch: Path, count: int = 100_000) -> None:
    value = {f"t{n}": row for n, row in enumerate(np.random.default_rng(0).standard_normal((count, 16), np.float32))}
    with gradstore.open(scratch / "many") as store:
        put, cid = timed(store.put, value)
        times = put, timed(store.get, cid)[0], timed(store.get, cid, names="t77777")[0]
    print_table("100,000 tensors in a version", ("Put, s", "Get, s", "Get one, s"), [[f"{t:.1f}" for t in times]])


def status_bytes(field: str) -> int:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def peak_megabytes(folder: Path, operation: str) -> float:
    """The rise of a new process's resident size, mapped files and numba included, less the value. No cache."""
    if "put" in operation:
        value = np.random.default_rng(0).standard_normal(LARGE_SHAPE, np.float32)
        if "delta" in operation:
            value *= np.float32(0.999)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_bytes("VmRSS")
    with gradstore.open(folder, cache_bytes=0) as store:
        if "put" in operation:
            store.put(value, ref="run")
        else:
            before += store.get("run").nbytes
        if store.info("run").tensors[""].delta != ("delta" in operation):
            raise AssertionError(f"{operation} did not take the path that it is meant to measure")
    return (status_bytes("VmHWM") - before) / 1e6


def large_tensor(scratch: Path) -> list[Bar]:
    peaks = {}
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for operation in ("put", "get", "put of a delta", "get of a delta"):
            peaks[operation] = pool.submit(peak_megabytes, scratch / "large", operation).result()
    shutil.rmtree(scratch / "large")
    return [Bar(f"Peak MB beyond the value, 2 GiB {name}", peak, at_most=300) for name, peak in peaks.items()]


def run(traces: Path, scratch: Path) -> list[Bar]:
    bars = long_history(scratch) + fingerprints(scratch)
    many_tensors(scratch)
    return bars + (large_tensor(scratch) if Path("/proc/self/clear_refs").exists() else [])
