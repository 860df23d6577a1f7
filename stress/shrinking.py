"""Pushes, pulls, drops, expiry and two gcs with no grace at once on one remote, on MinIO and in a folder.

Every request is delayed at random, so that calls interleave in many orders, and some calls are killed at a request.
"""

import os
import random
import signal
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gradstore
from gradstore.blocks.remote.bucket import Bucket
from gradstore.blocks.remote.objects import Folder
from gradstore.transfer import object_store
from stress import servers
from stress.common import Child

CALLS_AT_ONCE = 5
KILLS_PER_REQUEST = 0.002
KEPT = "kept"  # a ref that only grows, and is never dropped


def disturb(chance: random.Random) -> None:
    def delayed(method: Callable[..., Any]) -> Callable[..., Any]:
        def request(*arguments: Any) -> Any:
            if chance.random() < KILLS_PER_REQUEST:
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(chance.random() * (0.5 if chance.random() < 0.03 else 0.004))
            return method(*arguments)

        return request

    object_store.SMALL_PUSH_BYTES = chance.choice([0, object_store.SMALL_PUSH_BYTES])
    for kind in (Bucket, Folder):
        for name in ("read", "size", "names", "listing", "write", "create", "delete"):
            setattr(kind, name, delayed(getattr(kind, name)))


def call(verb: str, source: Path, remote: str, step: int, chance: random.Random) -> str:
    """One disturbed call, in a process of its own. Returns how it ended."""
    disturb(chance)
    ref = chance.choice(["a", "b", "c", f"new{step}"])
    try:
        if verb == "append":
            gradstore.open(source, "r").push(remote, f"{KEPT}@{step}")
        elif verb == "push":  # few histories, so that the same content is often pushed while a gc deletes it
            gradstore.open(source, "r").push(
                remote, f"{chance.choice('abc')}~{chance.randrange(3)}", to=ref, force=True
            )
        elif verb == "pull":
            with gradstore.open(source.with_name(os.urandom(8).hex())) as copy:
                copy.pull(remote, KEPT)
                assert copy.verify().problems == []
        else:
            there = gradstore.open(remote, "r+")
            others = [name for name in there.refs if name != KEPT] or ["a"]
            if verb == "gc":
                return "freed" if there.gc(grace=0).blocks else "done"
            if verb == "drop":
                there.drop(chance.choice(others))
            else:
                there.expire(chance.choice([KEPT, *others]), keep_last=2)
    except gradstore.ConflictError:
        return "conflict"
    except gradstore.NotFoundError:
        assert verb in ("drop", "expire")
    return "done"


def check(source: Path, remote: str, acknowledged: int) -> int:
    """Each ref is verified through a handle of its own, so that another ref's index cannot hide a loss."""
    with gradstore.open(remote, "r") as there:
        names = list(there.refs)
        assert there.info(KEPT).step >= acknowledged, "a push is lost"
        assert np.array_equal(there.get(KEPT), gradstore.open(source, "r").get(there.refs[KEPT]))
    for name in names:
        with gradstore.open(remote, "r") as there:
            assert (problems := there.verify(name).problems) == [], problems
    return len(names)


def race(source: Path, remote: str, rounds: int, chance: random.Random) -> Counter[str]:
    counts, acknowledged = Counter[str](), 0
    assert Child(lambda: gradstore.open(source, "r").push(remote, f"{KEPT}@0").versions).wait() == (0, 1)
    for step in range(1, rounds + 1):
        verbs = ["append", "gc", *chance.choices(["push", "push", "pull", "drop", "expire", "gc"], k=CALLS_AT_ONCE - 2)]
        children = [Child(partial(call, verb, source, remote, step, random.Random(chance.random()))) for verb in verbs]
        for verb, (code, ending) in zip(verbs, [child.wait() for child in children], strict=True):
            assert code in (0, -signal.SIGKILL), f"{verb} failed"
            counts[f"{verb}: {'killed' if code else ending}"] += 1
            acknowledged = step if (verb, ending) == ("append", "done") else acknowledged
        code, checked = Child(partial(check, source, remote, acknowledged)).wait()
        assert not code
        counts["refs verified"] += checked
    return counts


def run(scratch: Path, quick: bool, seed: int) -> dict[str, Any]:
    """Only child processes use the bucket, since obstore does not survive a fork."""
    rounds, rng, chance = 3 if quick else 40, np.random.default_rng(seed), random.Random(seed)
    with gradstore.open(source := scratch / "source") as store:
        for _ in range(rounds + 1):
            store.put(rng.random(500), ref=KEPT)
        for ref, start in (("a", f"{KEPT}@1"), ("b", "a"), ("c", "a~1")):
            store.set_ref(ref, start)
            for _ in range(3):
                store.put(rng.random(500), ref=ref)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    with servers.Minio(scratch / "minio") as minio:
        os.environ.update(servers.s3_environment(minio.port))
        remotes = {"MinIO": f"s3://{servers.BUCKET}/shrinking", "folder": str(scratch / "remote")}
        return {kind: dict(sorted(race(source, url, rounds, chance).items())) for kind, url in remotes.items()}
