"""The time and peak memory of `verify` and `gc` on stores of 1 GB and 10 GB. Needs Linux."""

import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import gradstore
from benchmarks.harness import Bar, folder_bytes, print_table, timed
from benchmarks.scale import status_bytes

GIGABYTES = (1, 10)
SHAPES = [(256, 768), (768,), (256, 256), (256,), (256, 1024), (1024,), (1024, 256), (256,)] * 4
OPERATIONS = ("verify", "verify, deep", "gc with nothing to free", "gc of half the store")
PLAIN_READ = "a plain read of the file"


def fill(folder: Path, gigabytes: float) -> None:
    """Two runs of 13 MB steps take turns, so that their blocks alternate in the file. No block repeats."""
    rng = np.random.default_rng(0)
    gradients = [rng.standard_normal(shape, np.float32) for shape in SHAPES]
    with gradstore.open(folder) as store:
        for step in count():
            store.put([np.roll(each, step) * np.float32(1 + step / 1e4) for each in gradients], ref="ab"[step % 2])
            if step % 2 and folder_bytes(folder) >= gigabytes * 1e9:
                return


def measure(folder: Path, operation: str) -> tuple[float, float]:
    """Seconds, and the peak resident MB of the whole process, which must be a new one.

    The file is read from the disk, since the page cache may hold all of one store and only part of the other.
    """
    with open(folder / "data.mdb", "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if operation == PLAIN_READ:
            return timed(sum, map(len, iter(lambda: file.read(1 << 20), b"")))[0], status_bytes("VmHWM") / 1e6
    with gradstore.open(folder) as store:
        if "half" in operation:
            store.drop("b")
        if "gc" in operation:
            seconds, report = timed(store.gc)
            is_right = bool(report.versions) == ("half" in operation)
        else:
            store.get("a@0")  # loads the kernels
            seconds, is_right = timed(store.verify, deep="deep" in operation)
    if not is_right:
        raise AssertionError(f"{operation} did not do what it is meant to measure")
    return seconds, status_bytes("VmHWM") / 1e6


def run(traces: Path, scratch: Path) -> list[Bar]:
    found, measured = {}, (PLAIN_READ, *OPERATIONS)
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for size in GIGABYTES:
            fill(scratch / "store", size)
            found |= {(size, each): pool.submit(measure, scratch / "store", each).result() for each in measured}
            shutil.rmtree(scratch / "store")
    rows = ([each, *("{:.2f} s, {:.0f} MB".format(*found[size, each]) for size in GIGABYTES)] for each in measured)
    print_table("Time and peak memory", ("Operation", *(f"{size} GB" for size in GIGABYTES)), rows)
    small, large = GIGABYTES
    growth = max(found[large, each][0] / found[small, each][0] for each in OPERATIONS) / (large / small)
    return [
        Bar("verify and gc: worst growth of the time / growth of the store", growth, at_most=1.2),
        Bar("verify and gc: peak MB", max(peak for _, peak in found.values()), at_most=300),
    ]
