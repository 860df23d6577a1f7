"""A long run with a budget and a remote on MinIO. The run is killed and resumed, and the remote goes away.

An unrecorded run of the same loop gives the state that each step must restore to.
"""

import ctypes
import mmap
import os
import random
import re
import signal
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from blake3 import blake3

import gradstore
from gradstore.recording import audit, record, restore
from gradstore.recording.run import State
from stress import servers
from stress.common import Child, warm_up

REMOTE = f"s3://{servers.BUCKET}/soak"
SIZES = {"weight": 10_000, "bias": 100}
KILLS, CHECKPOINT_EVERY, SECONDS = 8, 50, 3600
CATCH_UP_MB = 150  # the push after an outage holds eight packs at once, and `malloc` keeps that memory for reuse
OUTAGES = ((0.2, 0.23), (0.6, 0.85))  # as shares of the run; the budget has room for the steps of the first


def descend(state: State, gradients: dict[str, Any], settings: Any) -> State:
    momentum = {name: each * np.float32(0.9) + gradients[name] for name, each in state["optimizer"].items()}
    return {
        "weights": {name: each - momentum[name] / 64 for name, each in state["weights"].items()},
        "optimizer": momentum,
    }


def first_state() -> State:
    return {
        part: {name: np.zeros(size, np.float32) for name, size in SIZES.items()} for part in ("weights", "optimizer")
    }


def gradients_at(state: State, step: int) -> dict[str, np.ndarray]:
    noise = np.random.default_rng(step)
    return {name: each + noise.standard_normal(each.size, np.float32) for name, each in state["weights"].items()}


def checksum(state: State) -> bytes:
    return blake3(b"".join(state[part][name].tobytes() for part in ("weights", "optimizer") for name in SIZES)).digest(
        8
    )


def reference(steps: int) -> list[bytes]:
    checksums = [checksum(state := first_state())]
    for step in range(1, steps + 1):
        checksums.append(checksum(state := descend(state, gradients_at(state, step), None)))
    return checksums


class MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("used", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def sample_memory() -> tuple[float, float, float]:
    """MB in use from `malloc`, thousands of Python's own blocks, and resident MB, which include freed memory."""
    (read := ctypes.CDLL(None).mallinfo2).restype = MallocInfo
    info, resident = read(), int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return (info.mapped + info.used) / 1e6, sys.getallocatedblocks() / 1e3, resident * 1024 / 1e6


def train(folder: Path, steps: int, budget: int, rewinds: bool, finished: np.ndarray) -> tuple[list[Any], list[str]]:
    """Resume from the last step or, as a trainer would, from its checkpoint. Returns memory samples and warnings."""
    state, start, memory = first_state(), 0, []
    with warnings.catch_warnings(record=True) as warned, gradstore.open(folder) as store:
        warnings.simplefilter("always")
        if "run" in store.refs:
            start = max(step for step in store.restorable("run") if not rewinds or step % CHECKPOINT_EVERY == 0)
            state = restore(store, f"run@{start}", descend).state
        options = {"max_bytes": budget, "push_to": REMOTE, "start_step": start, "rewind": True}
        with record(store, "run", state, descend, **options) as recorder:
            for step in range(start + 1, steps + 1):
                state = recorder.update(state, gradients_at(state, step))
                finished[0] = step
                if step > steps // 2 and step % (steps // 50) == 0:  # after the last kill
                    recorder.flush()  # the queue's size depends on the machine's speed
                    memory.append(sample_memory())
    return memory, [str(each.message) for each in warned]


def ranges_of(steps: list[int]) -> list[tuple[int, int]]:
    members = set(steps)
    firsts, lasts = ([step for step in steps if step + side not in members] for side in (-1, 1))
    return list(zip(firsts, lasts, strict=True))


def check(folder: Path, expected: list[bytes], source: str | None = None) -> list[int]:
    """Audit each range of restorable steps, which replays every one, and restore its ends and its middle."""
    with gradstore.open(folder) as store:
        if source:
            store.pull(source, "run")
        assert store.verify().ok
        assert [version.step for version in store.log("run")] == list(range(store.info("run").step, -1, -1))
        for first, last in ranges_of(steps := store.restorable("run")):
            report = audit(store, f"run@{last}", descend)
            assert report.ok, report
            assert report.replayed == last - first, (report, first, last)
            for step in {first, (first + last) // 2, last}:
                assert checksum(restore(store, f"run@{step}", descend).state) == expected[step], f"step {step} is wrong"
        return steps


def run(scratch: Path, quick: bool, seed: int) -> dict[str, Any]:
    steps, budget = (2000, 15 * 10**6) if quick else (20_000, 150 * 10**6)
    warm_up(scratch)
    chance, folder, kills = random.Random(seed), scratch / "store", 2 if quick else KILLS
    expected, finished = Child(partial(reference, steps), SECONDS).result(), np.frombuffer(mmap.mmap(-1, 8), np.int64)
    stops = [int(steps / 2 * (number + chance.uniform(0.5, 1)) / kills) for number in range(kills)]
    peak, lost_at_kills, checked = 0, [], 0
    with servers.Minio(scratch / "minio") as minio:
        os.environ |= servers.s3_environment(minio.port)
        for number, stop in enumerate([*stops, steps + 1]):
            finished[0] = 0
            child = Child(partial(train, folder, steps, budget, number % 4 > 1, finished), SECONDS)
            while finished[0] < stop and not os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                is_up = not any(start <= finished[0] / steps < end for start, end in OUTAGES)
                if finished[0] and is_up != (minio.process.poll() is None):
                    minio.start() if is_up else minio.kill()
                peak = max(peak, sum(file.stat().st_size for file in folder.glob("*.mdb")))
                time.sleep(0.01)
            if stop <= steps:
                at_least, ending = int(finished[0]), (signal.SIGKILL, signal.SIGTERM)[number % 2]
                os.kill(child.pid, ending)
                assert child.wait()[0] == -ending
            else:
                memory, warned = child.result()
            checked += len(kept := Child(partial(check, folder, expected), SECONDS).result())
            if stop <= steps and ending == signal.SIGKILL:
                lost_at_kills.append(int(finished[0]) - kept[-1])
            else:
                assert kept[-1] >= (at_least if stop <= steps else steps), "a finished step was lost"
        arrived = Child(partial(check, scratch / "pulled", expected, REMOTE), SECONDS).result()

    lists = (found[1].split(", ") for each in warned if (found := re.search("given up steps (.*) before", each)))
    bounds = [[*map(int, text.split(" to "))] for each in lists for text in each]
    given_up = {step for each in bounds for step in range(each[0], each[-1] + 1)}
    missing = set(range(steps + 1)).difference(arrived)
    assert missing <= given_up, f"the remote lacks steps that no warning named: {ranges_of(sorted(missing - given_up))}"
    # The quick form can run through its whole budget while MinIO starts, or between two retries of a push.
    in_outage = all(OUTAGES[1][0] - 0.1 <= step / steps <= OUTAGES[1][1] for step in given_up)
    assert quick or in_outage, f"steps were given up outside the long outage: {ranges_of(sorted(given_up))}"
    assert peak <= 1.1 * budget, f"the store took {peak} bytes"
    heap, blocks, resident = np.reshape(memory, (5, -1, 3)).min(axis=1).T.round().tolist()  # a push may be under way
    assert quick or all(each[-1] <= 1.1 * max(each[:2]) for each in (heap, blocks)), f"memory grew: {heap}, {blocks}"
    assert resident[-1] <= resident[0] + CATCH_UP_MB, f"the resident size grew: {resident} MB"
    return {
        "steps": steps,
        "peak of disk / budget": round(peak / budget, 3),
        "MB in use, in each fifth of the second half": str(heap),
        "thousands of Python's blocks": str(blocks),
        "resident MB": str(resident),
        "steps lost at each SIGKILL": lost_at_kills,
        "local steps checked": checked,
        "restorable at the end": str(ranges_of(kept)),
        "steps restorable from the remote": len(arrived),
        "given up": str(ranges_of(sorted(given_up))),
        "warnings": len(warned),
    }
