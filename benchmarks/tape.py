"""What the tape costs beside fingerprints alone: bytes on disk, step time, peak memory, and the time to rebuild."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import NamedTuple

import gradstore
from benchmarks.harness import Bar, folder_bytes, print_table, timed
from benchmarks.recording import train

LONG_RUN = 1000


class Setup(NamedTuple):
    stretch: int
    rounds: int
    least_ratio: int
    most_slowdown: float


SETUPS = {"small GPT": Setup(20, 5, 400, 1.25), "distilgpt2": Setup(3, 3, 5000, 1.05)}


def build(name: str):
    import torch

    from benchmarks import traces

    torch.manual_seed(0)
    return traces.small_gpt() if name == "small GPT" else traces.distilgpt2()


def times(name: str, folder: Path) -> dict[str, float]:
    """Stretches take turns. Each is timed from after its first step, which is checked, until it is on disk."""
    from gradstore.torch import record

    (model, optimizer, loss), setup = build(name), SETUPS[name]
    seconds = {each: [] for each in ("unrecorded", "fingerprint", "tape", "rebuild")}
    train(optimizer, loss, 2)
    for round_ in range(setup.rounds):
        seconds["unrecorded"].append(timed(train, optimizer, loss, setup.stretch)[0])
        for codec in ("fingerprint", "tape"):
            path = folder / f"{codec}-{round_}"
            with gradstore.open(path) as store, record(store, "run", model, optimizer, codec=codec, check_bytes=0) as r:
                train(optimizer, loss, 1)
                r.flush()
                seconds[codec].append(timed(train, optimizer, loss, setup.stretch)[0] + timed(r.flush)[0])
        with gradstore.open(path, "r", trust_tapes=True) as store:
            assert all(each.taped for each in store.log("run") if each.step)
            store.get("run@1")
            steps = store.replay("run", 2, framework="torch")
            seconds["rebuild"].append(timed(sum, (len(each) for _, each in steps))[0])

    def ratio(a: str, b: str) -> float:
        return median(x / y for x, y in zip(seconds[a], seconds[b], strict=True))

    step = median(seconds["unrecorded"]) / setup.stretch
    return {"step": step, "slowdown": ratio("tape", "fingerprint"), "rebuild": ratio("rebuild", "unrecorded")}


def bytes_a_step(name: str, folder: Path) -> tuple[int, float]:
    """The raw bytes of a step's gradients, and by how much a step makes the store's folder grow."""
    from gradstore.torch import record

    model, optimizer, loss = build(name)
    steps = 4 * SETUPS[name].stretch
    with gradstore.open(folder) as store, record(store, "run", model, optimizer, codec="tape") as recorder:
        train(optimizer, loss, 3)
        recorder.flush()
        before = folder_bytes(folder)
        train(optimizer, loss, steps)
        recorder.flush()
        return sum(each.grad.nbytes for each in model.parameters()), (folder_bytes(folder) - before) / steps


def peaks(name: str, codec: str, folder: Path) -> tuple[int, int]:
    """The process's peak resident size in a step whose tape is checked, and in later steps. Linux only."""
    from gradstore.torch import record

    def peak_of(steps: int) -> int:
        Path("/proc/self/clear_refs").write_text("5")
        train(optimizer, loss, steps)
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    model, optimizer, loss = build(name)
    train(optimizer, loss, 2)
    with gradstore.open(folder) as store, record(store, "run", model, optimizer, codec=codec):
        checked = peak_of(1)
        train(optimizer, loss, 3)
        return checked, peak_of(3)


def long_run(folder: Path) -> list[Bar]:
    from gradstore.torch import record

    model, optimizer, loss = build("small GPT")
    with ExitStack() as entered:
        for codec in ("lossless", "tape"):
            store = entered.enter_context(gradstore.open(folder / codec))
            entered.enter_context(record(store, "run", model, optimizer, codec=codec))
        train(optimizer, loss, LONG_RUN)
    sizes = {codec: folder_bytes(folder / codec) for codec in ("lossless", "tape")}
    with gradstore.open(folder / "tape", "r", trust_tapes=True) as store:
        wait = timed(store.get, f"run@{LONG_RUN - 1}")[0]
    row = [f"{sizes['lossless'] / 1e6:,.0f}", f"{sizes['tape'] / 1e6:.1f}", f"{wait:.0f}"]
    print_table(f"A run of {LONG_RUN} steps", ["lossless, MB", "tape, MB", "the longest get, s"], [row])
    return [Bar(f"Size of {LONG_RUN} steps, lossless / tape", sizes["lossless"] / sizes["tape"], at_least=100)]


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(name: str, folder: Path) -> list[Bar]:
    setup = SETUPS[name]
    raw, stored = in_new_process(bytes_a_step, name, folder / "size")
    measured = in_new_process(times, name, folder)
    base, tape = (in_new_process(peaks, name, codec, folder / codec) for codec in ("fingerprint", "tape"))
    row = [f"{raw:,}", f"{stored:,.0f}", f"{measured['step'] * 1e3:.0f}", f"{base[1] / 1e3:.0f}"]
    print_table(name, ["gradient bytes", "bytes a step", "unrecorded step, ms", "peak MB, fingerprints"], [row])
    return [
        Bar(f"{name}: raw gradient bytes / a step's bytes on disk", raw / stored, at_least=setup.least_ratio),
        Bar(f"{name}: step time, tape / fingerprints", measured["slowdown"], at_most=setup.most_slowdown),
        Bar(f"{name}: peak memory, tape / fingerprints", tape[1] / base[1], at_most=1.1),
        Bar(f"{name}: the same in a checked step", tape[0] / base[0], at_most=1.5),
        Bar(f"{name}: rebuilding a step / training it", measured["rebuild"], at_most=1.3),
    ]


def run(traces: Path, scratch: Path) -> list[Bar]:
    return [bar for name in SETUPS for bar in measure(name, scratch / name)] + long_run(scratch / "long")
