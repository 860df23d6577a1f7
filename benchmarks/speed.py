"""Durable writes and warm reads beside the peers. They take turns at every step, so drift hits all alike."""

import os
import shutil
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from random import Random
from statistics import geometric_mean, median
from time import perf_counter, sleep

import gradstore
from benchmarks.charts import chart
from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.harness import (
    Bar,
    Step,
    check_same,
    folder_bytes,
    load_trace,
    print_table,
    raw_bytes,
    timed,
    trace_names,
)

GRADIENTS = ("distilgpt2-bf16", "gpt-f32", "gpt-bf16", "gpt-f16", "cnn-f32", "minilm-f32")
WEIGHTS = "gpt-weights-f32"
ROUNDS = 3
ON_EVERY_TRACE = ("gradstore", "ZipNN")
"""The other contenders run only on the first trace, since most of them are far slower."""
SETTLE_SECONDS = 0.02  # OpenMP's threads spin for a while after their work, on the next contender's cores


def in_turn(contenders: dict[str, Contender], number: int) -> list[tuple[str, Contender]]:
    """A new order at each step, so that none always follows the same other."""
    return Random(number).sample(list(contenders.items()), len(contenders))


def warm(folder: Path) -> None:
    """A machine may page out what has lain idle while the other contenders were writing."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb", buffering=0) as file:
            while file.read(1 << 20):
                pass


def one_round(
    steps: list[Step], names: list[str], scratch: Path, seconds: dict[tuple[str, str], list[float]]
) -> dict[str, float]:
    """Adds to `seconds`, and returns each folder's share of the raw bytes."""
    contenders = {name: CONTENDERS[name](scratch / name) for name in names}
    keys = defaultdict(list)
    for number, step in enumerate(steps):
        for name, contender in in_turn(contenders, number):
            prepared = contender.prepare(step)
            os.sync()
            sleep(SETTLE_SECONDS)
            took, key = timed(contender.write, number, prepared)
            keys[name].append(key)
            if number:  # a put with a parent
                seconds[name, "put"].append(took)
    for contender in contenders.values():
        contender.close()
    warm(scratch)
    for number, step in enumerate(steps):
        for name, contender in in_turn(contenders, number):
            sleep(SETTLE_SECONDS)
            took, value = timed(contender.read, keys[name][number])
            seconds[name, "get"].append(took)
            check_same(map(contender.as_numpy, value.values()), step)
            del value
    for name in {"gradstore", "level=max"}.intersection(names):
        with gradstore.open(scratch / name, "r") as store:
            moments = [perf_counter(), *(perf_counter() for _ in store.replay("run"))]
        seconds[name, "replay"] += [after - before for before, after in pairwise(moments)]
    shares = {name: folder_bytes(scratch / name) / sum(map(raw_bytes, steps)) for name in contenders}
    for name in contenders:
        shutil.rmtree(scratch / name)
    return shares


def measure(steps: list[Step], names: list[str], scratch: Path) -> dict[tuple[str, str], float]:
    """By contender, its "size" and each operation's raw megabytes a second: the median over all steps and rounds."""
    one_round(steps[:3], names, scratch, defaultdict(list))  # imports and compiles
    seconds = defaultdict(list)
    for _ in range(ROUNDS):
        shares = one_round(steps, names, scratch, seconds)
    rates = {key: raw_bytes(steps[0]) / 1e6 / median(times) for key, times in seconds.items()}
    return rates | {(name, "size"): share for name, share in shares.items()}


def draw(trace: str, rate: dict[tuple[str, str], float]) -> None:
    with chart("size-speed", 2, height=3.4) as panels:
        for axes, operation, title in zip(panels, ("put", "get"), ("Durable write", "Read"), strict=True):
            for name in CONTENDERS:
                is_ours, place = name in ("gradstore", "level=max"), (rate[name, operation], 100 * rate[name, "size"])
                axes.plot(*place, "o", color="C3" if is_ours else "gray")
                text = {"level=max": "gradstore,\nlevel=max"}.get(name, name)
                lift = -12 if name in ("pcodec", "gradstore", "Icechunk", "ZipNN") else 6
                axes.annotate(
                    text, place, (0, lift), textcoords="offset points", ha="center", weight=700 if is_ours else 400
                )
            axes.set(title=f"{title} of {trace}", xscale="log", xlabel="raw MB/s", ylim=(40, 108))
            axes.margins(x=0.2)
            axes.xaxis.set_major_formatter("{x:g}")
            axes.set_xticks(
                [tick for tick in (30, 100, 300, 1000, 3000) if axes.get_xlim()[0] < tick < axes.get_xlim()[1]]
            )
            axes.minorticks_off()
        panels[0].set_ylabel("size, % of raw")


def run(traces: Path, scratch: Path) -> list[Bar]:
    present = trace_names(traces)
    names = [name for name in (*GRADIENTS, WEIGHTS) if name in present] or present
    rates = {
        name: measure(load_trace(traces, name), list(ON_EVERY_TRACE if at else CONTENDERS), scratch)
        for at, name in enumerate(names)
    }
    first, operations = rates[names[0]], ("put", "get", "replay")
    rows = (
        [each, *(f"{first[who, each]:.0f}" if (who, each) in first else "" for who in CONTENDERS)]
        for each in operations
    )
    print_table(f"Speed on {names[0]}, in raw MB/s", ("Operation", *CONTENDERS), rows)
    draw(names[0], rates[names[0]])

    def ratios(operation: str, traces: list[str]) -> list[float]:
        return [rates[name]["gradstore", operation] / rates[name]["ZipNN", operation] for name in traces]

    rows = (
        [
            name,
            *(f"{rate['gradstore', each]:.0f}" for each in operations),
            *(f"{ratios(each, [name])[0]:.2f}" for each in ("put", "get")),
        ]
        for name, rate in rates.items()
    )
    print_table("Speed in raw MB/s, and beside ZipNN", ("Trace", *operations, "put / ZipNN", "get / ZipNN"), rows)
    gradients = [name for name in names if name != WEIGHTS] or names
    bars = [
        Bar("Gradients: get / ZipNN's, geometric mean", geometric_mean(ratios("get", gradients)), at_least=1.6),
        Bar("Gradients: get / ZipNN's, worst trace", min(ratios("get", gradients)), at_least=1.2),
        Bar("Gradients: put / ZipNN's, geometric mean", geometric_mean(ratios("put", gradients)), at_least=1.4),
    ]
    if rate := rates.get(WEIGHTS):
        bars += [
            Bar(
                f"{WEIGHTS}: {ours} / ZipNN's {theirs}", rate["gradstore", ours] / rate["ZipNN", theirs], at_least=least
            )
            for ours, theirs, least in (("put", "put", 0.7), ("get", "get", 0.2), ("replay", "get", 0.3))
        ]
    wanted = [("gradstore", "put", "Icechunk", 2), ("gradstore", "get", "Icechunk", 3)]
    wanted += [("level=max", "put", "ZipNN", 0.2), ("level=max", "get", "ZipNN", 0.2)]
    return bars + [
        Bar(f"{names[0]}: {ours} {way} / {peer}'s", first[ours, way] / first[peer, way], at_least=least)
        for ours, way, peer, least in wanted
    ]
