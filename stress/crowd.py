"""Four writers, four readers and a gc loop, each a process, on one store."""

import random
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import gradstore
from gradstore.history import commit
from stress.common import Child, check_sound, check_value, put, warm_up

WRITERS = READERS = 4
KEEP_LAST, KEEP_EVERY = 5, 50


def write(folder: Path, end: float, line: int, chance: random.Random) -> dict[str, Any]:
    """Append to a shared ref and to one's own, and keep bringing garbage back into use."""
    store, own, scratch = gradstore.open(folder), f"own/{line}", f"scratch/{line}"
    said: dict[str, Any] = {"shared": [], own: [], "seconds": [], "counts": Counter()}
    count_restarts(said["counts"])
    while time.monotonic() < end:
        step = len(said[own])
        said["shared"].append(put(store, line, step, ref="shared"))
        start = time.monotonic()
        said[own].append(put(store, line, step, 25_000 if step % 97 == 96 else 100, ref=own))
        said["seconds"].append(time.monotonic() - start)
        if step % 10 == 9:
            store.expire(chance.choice([own, "shared"]), keep_last=KEEP_LAST, keep_every=KEEP_EVERY)
        for number in range(chance.randrange(1, 4)):  # few values, so their blocks and versions are often garbage
            last = put(store, 9, number, chance.choice([100, 1000]), ref=scratch)
        if chance.random() < 0.3:
            store.expire(scratch, keep_last=1)
        store.drop(scratch)
        time.sleep(chance.random() / 100)
        with suppress(gradstore.NotFoundError):  # a dropped history can be brought back, or is gone: never half
            if chance.random() < 0.5:
                store.set_ref(scratch, last)
            else:
                put(store, 9, 4, parent=last, ref=scratch)
            said["counts"]["revived"] += 1
        if scratch in store.refs:
            check_sound(store, scratch)
            store.drop(scratch)
    return said


def count_restarts(counts: Counter[str]) -> None:
    check = commit._check_whole

    def counting(*arguments: Any) -> None:
        counts["puts that met a sweep"] += 1
        try:
            check(*arguments)
        except commit.SweptError:
            counts["puts that started over"] += 1
            raise

    commit._check_whole = counting


def read(folder: Path, end: float, chance: random.Random) -> Counter[str]:
    store, counts = gradstore.open(folder, "r", cache_bytes=chance.choice([0, 1 << 26])), Counter[str]()
    while time.monotonic() < end:
        ref = chance.choice(list(store.refs))
        try:
            version = chance.choice(list(islice(store.log(ref), 2 * KEEP_LAST)))
            check_value(store, version)
            counts["right"] += 1
        except gradstore.NoPayloadError:
            assert ref.startswith("scratch") or (store.info(version).expired and version.step % KEEP_EVERY)
            counts["expired"] += 1
        except gradstore.NotFoundError:
            assert ref.startswith("scratch")
            counts["dropped"] += 1
        if chance.random() < 0.002:
            problems = store.verify().problems
            assert not problems, problems
            counts["verified"] += 1
    return counts


def collect(folder: Path, end: float) -> Counter[str]:
    store, counts = gradstore.open(folder), Counter[str]()
    while time.monotonic() < end:
        report = store.gc()
        counts.update({"rounds": 1, "blocks": report.blocks, "megabytes": report.freed_bytes / 1e6})
    return counts


def run(scratch: Path, quick: bool, seed: int) -> dict[str, Any]:
    warm_up(scratch)
    folder, seconds = scratch / "store", 4 if quick else 300
    with gradstore.open(folder) as store:
        first = put(store, 0, 0, ref="shared")
    end = time.monotonic() + seconds
    chances = (random.Random(f"{seed} {number}") for number in range(WRITERS + READERS))
    writers = [Child(partial(write, folder, end, line, next(chances)), seconds + 300) for line in range(WRITERS)]
    readers = [Child(partial(read, folder, end, next(chances)), seconds + 300) for _ in range(READERS)]
    collector = Child(partial(collect, folder, end), seconds + 300)
    codes, results = zip(*(child.wait() for child in (*writers, *readers, collector)), strict=True)
    assert not any(codes), codes
    said = results[:WRITERS]
    with gradstore.open(folder) as store:
        check_sound(store)
        shared = [first, *(cid for each in said for cid in each["shared"])]
        assert sorted(map(str, store.log("shared"))) == sorted(shared), "an update is lost"
        for line, each in enumerate(said):
            assert list(map(str, store.log(f"own/{line}"))) == each[f"own/{line}"][::-1], "an update is lost"
        for version in (version for ref in store.refs for version in store.log(ref) if not version.expired):
            check_value(store, version)
    waits = np.concatenate([each["seconds"] for each in said]) * 1000
    return {
        "appends": len(shared) - 1 + len(waits),
        **sum((each["counts"] for each in said), Counter()),
        "put, ms": {
            "median": round(np.median(waits)),
            "99%": round(np.quantile(waits, 0.99)),
            "most": round(max(waits)),
        },
        "reads": sum(results[WRITERS:-1], Counter()),
        "gc": {name: round(number) for name, number in results[-1].items()},
    }
