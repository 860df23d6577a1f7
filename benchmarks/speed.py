"""Durable writes and warm reads beside the peers. They take turns at every step, so drift hits all alike."""

import os
import shutil
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from random import Random
from statistics import median
from time import perf_counter, sleep

import gradstore
from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.harness import Bar, Step, check_same, load_trace, print_table, raw_bytes, timed, trace_names

GRADIENTS = ("distilgpt2-bf16", "gpt-f32")
WEIGHTS = "gpt-weights-f32"
ROUNDS = 4
SETTLE_SECONDS = 0.02  # OpenMP's threads spin for a while after their work, on the next contender's cores


def in_turn(contenders: dict[str, Contender], number: int) -> list[tuple[str, Contender]]:
    """A new order at each step, so that none always follows the same other."""
    return Random(number).sample(list(contenders.items()), len(contenders))


def one_round(steps: list[Step], scratch: Path, seconds: dict[tuple[str, str], list[float]]) -> None:
    contenders = {name: kind(scratch / name) for name, kind in CONTENDERS.items()}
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
    for number, step in enumerate(steps):
        for name, contender in in_turn(contenders, number):
            sleep(SETTLE_SECONDS)
            took, value = timed(contender.read, keys[name][number])
            seconds[name, "get"].append(took)
            check_same(map(contender.as_numpy, value.values()), step)
            del value
    with gradstore.open(scratch / "gradstore", "r") as store:
        moments = [perf_counter(), *(perf_counter() for _ in store.replay("run"))]
    seconds["gradstore", "replay"] += [after - before for before, after in pairwise(moments)]
    for name in contenders:
        shutil.rmtree(scratch / name)


def measure(steps: list[Step], scratch: Path) -> dict[tuple[str, str], float]:
    """Raw megabytes a second, by contender and operation: the median over all steps of all rounds."""
    one_round(steps[:3], scratch, defaultdict(list))  # imports and compiles
    seconds = defaultdict(list)
    for _ in range(ROUNDS):
        one_round(steps, scratch, seconds)
    return {key: raw_bytes(steps[0]) / 1e6 / median(times) for key, times in seconds.items()}


def run(traces: Path, scratch: Path) -> list[Bar]:
    present = trace_names(traces)
    names = [name for name in (*GRADIENTS, WEIGHTS) if name in present] or present
    rates = {name: measure(load_trace(traces, name), scratch) for name in names}
    rows = (
        [name, operation, *(f"{rate[who, operation]:.0f}" if (who, operation) in rate else "" for who in CONTENDERS)]
        for name, rate in rates.items()
        for operation in ("put", "get", "replay")
    )
    print_table("Speed, in raw MB/s", ("Trace", "Operation", *CONTENDERS), rows)

    bars = []
    for name, rate in rates.items():
        if name == WEIGHTS:
            wanted = [("put", "ZipNN", "put", 0.7), ("replay", "ZipNN", "get", 0.3)]
        else:
            wanted = [("put", "ZipNN", "put", 1.2), ("put", "Icechunk", "put", 2)]
            wanted += [("get", "ZipNN", "get", 1.0), ("get", "Icechunk", "get", 3)]
        bars += [
            Bar(f"{name}: {ours} / {peer}'s {theirs}", rate["gradstore", ours] / rate[peer, theirs], at_least=least)
            for ours, peer, theirs, least in wanted
        ]
    return bars
