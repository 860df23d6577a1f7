"""Fail the Nth write, sync or rename of each operation, for every N, in the C library under LMDB."""

import ctypes
import errno
import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import gradstore
from gradstore.retention import expire, gc
from stress.common import ROOT, check_sound, check_value, put

FOR_EVER = 1 << 40
MANNERS = {"no room once": (0, errno.ENOSPC), "a short write": (0, 0), "failing from then on": (FOR_EVER, errno.EIO)}

OPERATIONS: dict[str, Callable[[gradstore.Store], object]] = {
    "put": lambda store: put(store, 0, 9, ref="run"),
    "large put": lambda store: put(store, 0, 9, 30_000, ref="run"),
    "set_ref": lambda store: store.set_ref("run", "run~1"),
    "drop": lambda store: store.drop("side"),
    "expire": lambda store: store.expire("run", keep_last=1),
    "gc": lambda store: store.gc(),
    "compact": lambda store: store.compact(),
}


def run(scratch: Path, quick: bool, seed: int) -> dict[str, Any]:
    library = scratch / "failing.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("failing.c"), "-ldl"], check=True)
    command = [sys.executable, "-m", "stress.faults", scratch, *["quick"] * quick]
    environment = os.environ | {"LD_PRELOAD": str(library)}
    return json.loads(subprocess.run(command, env=environment, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)


def build(folder: Path) -> None:
    with gradstore.open(folder) as store:
        for step in range(4):
            put(store, 0, step, ref="run")
            put(store, 1, step, ref="junk")
        put(store, 2, 0, 1000, ref="freed")
        put(store, 3, 0, ref="side")
        store.drop("freed")
        store.gc()
        store.drop("junk")


def visible(store: gradstore.Store) -> dict[str, list[Any]]:
    roots = {**store.refs, **{str(head): head for head in store.heads}}
    return {name: [(str(each), each.expired) for each in store.log(cid)] for name, cid in roots.items()}


def fail_each_call(scratch: Path, name: str, further: int, code: int, outcomes: Counter[str]) -> None:
    """Each time, the store is as before or, unless the operation failed without a word, as after."""
    operation, folder = OPERATIONS[name], scratch / "trial"
    with gradstore.open(shutil.copytree(scratch / "model", folder)) as store:
        before, _, after = visible(store), operation(store), visible(store)
    for number in count(1):
        shutil.rmtree(folder)
        with gradstore.open(shutil.copytree(scratch / "model", folder)) as store:
            calls, error = attempt(lambda: operation(store), number, further, code)
            now, is_unsynced = visible(store), "change has been made" in error
            if name == "expire" and error:  # it goes in several transactions, and the rest can be done later
                assert all(
                    old == new or new in after["run"] for old, new in zip(before["run"], now["run"], strict=True)
                )
            else:
                assert now == (after if not error or is_unsynced else before), (name, number, error)
            check_sound(store)
            if now != after or name in ("gc", "compact"):
                operation(store)
            assert visible(store) == after
            check_value(store, store.info(put(store, 0, 10, ref="run")))
            store.gc()
            check_sound(store)
        assert sorted(os.listdir(folder)) == ["data.mdb", "lock.mdb"]
        if calls < number:
            assert not error
            break
        outcomes["made, but the last sync failed" if is_unsynced else "refused" if error else "got round it"] += 1
    assert number > 3, f"{name} made no calls that could be failed"
    shutil.rmtree(folder)


def fail_creation(folder: Path, further: int, code: int, outcomes: Counter[str]) -> None:
    for number in count(1):
        calls, error = attempt(lambda: gradstore.open(folder).close(), number, further, code)
        with gradstore.open(folder) as store:
            store.put(1)
            check_sound(store)
        shutil.rmtree(folder)
        if calls < number:
            return
        outcomes["refused" if error else "got round it"] += 1


def attempt(work: Callable[[], object], number: int, further: int, code: int) -> tuple[int, str]:
    """How many calls `work` made, and its error."""
    fail_from = ctypes.CDLL(None).fail_from
    fail_from.argtypes, fail_from.restype = [ctypes.c_long, ctypes.c_long, ctypes.c_int], ctypes.c_long
    fail_from(number, number + further, code)
    try:
        work()
    except gradstore.StorageError as error:
        return fail_from(0, 0, 0), str(error)
    return fail_from(0, 0, 0), ""


def main(scratch: Path, quick: bool) -> None:
    gc.BLOCKS_AT_ONCE, expire.VERSIONS_AT_ONCE = (16, 2) if quick else (4, 1)
    build(scratch / "model")
    figures: dict[str, Counter[str]] = {name: Counter() for name in ("create", *OPERATIONS)}
    for further, code in list(MANNERS.values())[-1 if quick else 0 :]:
        fail_creation(scratch / "new", further, code, figures["create"])
        for name in OPERATIONS:
            if not (quick and name == "large put"):
                fail_each_call(scratch, name, further, code, figures[name])
    print(json.dumps({name: outcomes for name, outcomes in figures.items() if outcomes}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), "quick" in sys.argv[2:])
