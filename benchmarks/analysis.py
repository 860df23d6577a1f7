"""Questions about long runs: diverge, scan, table, report and einsum."""

import json
import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import numpy as np

import gradstore
from benchmarks.harness import Bar, timed
from benchmarks.scale import status_bytes
from gradstore import recording, report
from gradstore import tensorlogic as tl

VERSIONS, TENSORS = 100_000, 20
RECORDED_VERSIONS = 10_000
FLIP_STEP, FLIP_TENSOR = 73_219, "layers.7.weight"
SPIKES = {step: f"layers.{step % TENSORS}.weight" for step in range(1009, VERSIONS, 4001)}
HISTORY_SHAPE = (512, 1024, 1024)
COMPARED_STEPS = 32  # with all 512; three blocks, and so three passes


def write_steps(folder: Path, ref: str, steps: range) -> None:
    """Both runs have the spikes, and "bad" a flipped bit too. Their meta differs, so they share no node."""
    with gradstore.open(folder, threads=1) as store:
        for step in steps:
            rng = np.random.default_rng(step)
            value = {f"layers.{n}.weight": row for n, row in enumerate(rng.standard_normal((TENSORS, 64), np.float32))}
            if step in SPIKES:
                value[SPIKES[step]] *= 100
            if (ref, step) == ("bad", FLIP_STEP):
                value[FLIP_TENSOR].view(np.uint32)[5] ^= 1
            meta = {"loss": 1 + 3 / (1 + step / 5000) + 0.1 * rng.random(), "lr": 3e-4, "run": ref}
            store.put(value, ref=ref, meta=meta, codec="lossless" if ref == "good" else "fingerprint")


def write_recorded(folder: Path) -> None:
    """`record` adds settings and marks to each node, which makes it slower to read."""
    rng = np.random.default_rng(0)
    state = {"weights": {f"layers.{n}.weight": np.zeros(64, np.float32) for n in range(TENSORS)}}

    def update(state, gradients, settings):
        return {"weights": {name: each - settings["lr"] * gradients[name] for name, each in state["weights"].items()}}

    with (
        gradstore.open(folder) as store,
        recording.record(store, "run", state, update, codec="fingerprint") as recorder,
    ):
        for _ in range(RECORDED_VERSIONS - 1):
            gradients = dict(zip(state["weights"], rng.standard_normal((TENSORS, 64), np.float32), strict=True))
            state = recorder.update(state, gradients, {"lr": 3e-4})
            recorder.log(loss=rng.random())


def recorded_run(folder: Path) -> list[Bar]:
    times = {each.__name__: median(fresh(folder, each, "run")[0] for _ in range(3)) for each in (tl.scan, tl.table)}
    return [
        Bar(f"{name} of a recorded run, thousand versions a second", RECORDED_VERSIONS / 1e3 / time, at_least=10)
        for name, time in times.items()
    ]


def fresh(folder: Path, question, *arguments: str, **options: object) -> tuple[float, object]:
    """The time on a new handle, which has parsed nothing yet."""
    with gradstore.open(folder, "r") as store:
        return timed(question, store, *arguments, **options)


def spikes_shown(page: str) -> set[tuple[int, str]]:
    """The cells of the first heat map that are over ten times their median; scan's markers do not count."""
    heat = json.loads(re.search(r'id="heat-0".*?json">(.*?)</script>', page)[1])["data"][0]
    rows, columns = np.nonzero(np.array(heat["z"]) > 1)
    return {(heat["customdata"][row][column], heat["y"][row]) for row, column in zip(rows, columns, strict=True)}


def long_runs(folder: Path, page: Path) -> list[Bar]:
    searches = [fresh(folder, tl.diverge, "good", "bad") for _ in range(21)]
    scans, tables = ([fresh(folder, each, "good") for _ in range(3)] for each in (tl.scan, tl.table))
    found, findings = searches[0][1], {(each.step, each.tensor) for each in scans[0][1]}
    if (found.step, found.tensors) != (FLIP_STEP, [FLIP_TENSOR]) or findings != set(SPIKES.items()):
        raise AssertionError("diverge or scan did not find just what was planted")
    bars = [
        Bar("diverge, ms", 1e3 * median(time for time, _ in searches), at_most=50),
        Bar("scan, thousand versions a second", VERSIONS / 1e3 / median(time for time, _ in scans), at_least=10),
        Bar("table, thousand versions a second", VERSIONS / 1e3 / median(time for time, _ in tables), at_least=10),
    ]
    del scans, tables
    for runs in (["good"], ["good", "bad"]):
        what = "report on both runs" if runs[1:] else "report on one run"
        bars.append(Bar(f"{what}, s", fresh(folder, report.write, *runs, path=page)[0], at_most=30))
        bars.append(Bar(f"{what}, MB", page.stat().st_size / 1e6, at_most=10))
    lost = set(SPIKES.items()) - spikes_shown(page.read_text("utf-8"))
    return [*bars, Bar(f"Of {len(SPIKES)} spikes, lost from the heat map", len(lost), at_most=0)]


def peak_megabytes(folder: Path, subscripts: str) -> float:
    """The rise of a new process's resident size, with numba, mapped files and the result. No cache."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_bytes("VmRSS")
    with gradstore.open(folder, "r", cache_bytes=0) as store:
        steps = tl.history(store, "run")
        tl.einsum(subscripts, np.ones(len(steps)) if subscripts.startswith("t,") else steps[:COMPARED_STEPS], steps)
    return (status_bytes("VmHWM") - before) / 1e6


def write_wide(folder: Path) -> None:
    rng = np.random.default_rng(0)
    with gradstore.open(folder) as store:
        for _ in range(HISTORY_SHAPE[0]):
            store.put(rng.standard_normal(HISTORY_SHAPE[1:], np.float32), ref="run")


def equations(folder: Path) -> list[Bar]:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        peaks = {each: pool.submit(peak_megabytes, folder, each).result() for each in ("t,tij->ij", "sij,tij->st")}
    return [Bar(f"Peak MB of einsum `{each}` over 2 GiB", peak, at_most=300) for each, peak in peaks.items()]


def run(traces: Path, scratch: Path) -> list[Bar]:
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        for written in [pool.submit(write_steps, scratch / "long", ref, range(VERSIONS)) for ref in ("good", "bad")]:
            written.result()
    write_recorded(scratch / "recorded")
    write_wide(scratch / "wide")
    bars = long_runs(scratch / "long", scratch / "report.html") + recorded_run(scratch / "recorded")
    return bars + (equations(scratch / "wide") if Path("/proc/self/clear_refs").exists() else [])
