"""kill -9 and Ctrl-C at random moments of put, gc and compact."""

import os
import random
import shutil
import signal
import time
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import gradstore
from gradstore.retention import gc
from stress.common import Child, check_sound, check_value, put, warm_up

OPERATIONS = ("put", "gc", "compact")
KILLS_A_STORE = 10


def victim(folder: Path, operation: str, seed: int, pipe: int) -> None:
    """Say what has been acknowledged, and when `operation` begins and ends. After a Ctrl-C, go on in this process."""

    def tell(*words: object) -> None:
        os.write(pipe, " ".join(map(str, words)).encode() + b"\n")

    def interrupt(*_: object) -> None:
        interrupted.append(True)
        raise KeyboardInterrupt

    chance, store, interrupted = random.Random(seed), gradstore.open(folder), list[bool]()
    gc.BLOCKS_AT_ONCE = 4  # so that a small store is swept in many transactions
    step = store.info("run").step + 1
    rows = chance.choice([100, 2000, 2000, 25_000]) if operation == "put" else 100  # the largest takes a lease
    if operation != "put":
        tell("kept", put(store, 0, step, ref="run"))
        for junk in range(5):
            tell("dropped", put(store, 0, step + junk, ref="junk"))  # it shares blocks with the run, now and later
        store.drop("junk")
    store.expire("run", keep_last=3, keep_every=7)
    if operation == "compact":
        store.gc()
    signal.signal(signal.SIGINT, interrupt)  # a job in the background starts out deaf to it
    with suppress(KeyboardInterrupt):
        tell("begin", rows)
        if operation == "put":
            tell("kept", put(store, 0, step, rows, ref="run"))
        else:
            getattr(store, operation)()
        tell("end")
        while not interrupted:  # Python drops an exception that is raised in a finalizer
            time.sleep(0.01)
    tell("kept", put(store, 0, store.info("run").step + 1, ref="run"))
    store.gc()
    store.close()


class Trial:
    """One store, and what its writers have acknowledged."""

    def __init__(self, folder: Path, seconds: dict[Any, float]) -> None:
        self.folder, self.seconds = folder, seconds
        with gradstore.open(folder) as store:
            self.said: dict[str, set[str]] = {"kept": {put(store, 0, 0, ref="run")}, "dropped": set()}

    def strike(self, operation: str, how: int, chance: random.Random) -> bool:
        """Whether the signal came during the operation. The first of each kind is let finish, to time it."""
        ours, theirs = os.pipe()
        child = Child(partial(victim, self.folder, operation, chance.getrandbits(32), theirs))
        os.close(theirs)
        with ExitStack() as held, open(ours) as pipe:
            if operation != "compact" and chance.random() < 0.5:  # then LMDB's locks outlive the victim
                held.enter_context(gradstore.open(self.folder, "r"))
            kind, has_ended, began = None, False, 0.0
            for word, *rest in map(str.split, pipe):
                if word == "begin":
                    kind, began = (operation, *rest), time.monotonic()
                    if kind in self.seconds:
                        time.sleep(chance.uniform(0, self.seconds[kind]))
                        os.kill(child.pid, how)
                        self.seconds[kind] *= 1.05  # so that the delays go on covering the operation's end
                elif word == "end":
                    has_ended = True
                    if kind not in self.seconds:
                        self.seconds[kind] = time.monotonic() - began
                        os.kill(child.pid, how)
                    self.seconds[kind] *= 0.8
                else:
                    self.said[word].add(*rest)
            assert child.wait()[0] == (-signal.SIGKILL if how == signal.SIGKILL else 0)
            self.check()
        return not has_ended

    def check(self) -> None:
        with gradstore.open(self.folder, "r") as store:
            check_sound(store)
            history = list(store.log("run"))
            assert self.said["kept"] <= set(map(str, history)), "an acknowledged version is lost"
            for back, version in enumerate(history):
                if not version.expired:
                    check_value(store, version)
                assert not version.expired or (back >= 3 and version.step % 7)
            for dropped in self.said["dropped"]:  # a version that is still here is whole
                with suppress(gradstore.NotFoundError):
                    check_sound(store, dropped)

    def finish(self) -> None:
        """Nothing that the victims left behind outlasts a gc."""
        with gradstore.open(self.folder) as store:
            store.gc()
            store.compact()
            assert store.stats().total.versions == len(list(store.log("run")))
            assert not store.gc(dry_run=True).blocks
        assert sorted(os.listdir(self.folder)) == ["data.mdb", "lock.mdb"]
        self.check()
        shutil.rmtree(self.folder)


def run(scratch: Path, quick: bool, seed: int) -> dict[str, Any]:
    warm_up(scratch)
    chance, seconds, figures = random.Random(seed), {}, {}
    for how, wanted in ((signal.SIGKILL, 9 if quick else 1000), (signal.SIGINT, 6 if quick else 300)):
        landed, late = Counter(dict.fromkeys(OPERATIONS, 0)), 0
        for number in count():
            if landed.total() == wanted:
                break
            trial = Trial(scratch / str(number), seconds)
            for _ in range(min(KILLS_A_STORE, wanted - landed.total())):
                operation = min(OPERATIONS, key=landed.__getitem__)
                is_hit = trial.strike(operation, how, chance)
                landed[operation] += is_hit
                late += not is_hit
            trial.finish()
        figures[how.name] = {**landed, "after the operation": late}
    return figures
