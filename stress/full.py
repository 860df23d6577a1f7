"""A disk that is really full: a small tmpfs, mounted in a user namespace, which takes no privilege."""

import json
import os
import random
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import gradstore
from stress.common import ROOT, check_sound, check_value, put

DISK = "24m"


def on_small_disk(folder: Path, *command: object) -> list[str]:
    script = f'mount -t tmpfs -o size={DISK} none "$0" && exec "$@"'
    return ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, *map(str, (folder, *command))]


def is_possible(folder: Path) -> bool:
    return bool(shutil.which("unshare")) and not subprocess.run(on_small_disk(folder, "true")).returncode


def run(scratch: Path, quick: bool, seed: int) -> dict[str, Any]:
    command = on_small_disk(scratch, sys.executable, "-m", "stress.full", scratch, 2 if quick else 100, seed)
    return json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)


def fill(path: Path, leaving: int = 0) -> None:
    with open(path, "ab", buffering=0) as file:
        with suppress(OSError):
            while True:
                file.write(bytes(1 << 20))
        file.truncate(max(file.tell() - leaving, 0))


def fits(work: Callable[[], object]) -> bool:
    try:
        work()
    except gradstore.StorageError as error:
        if "full" not in str(error):
            raise
        return False
    return True


def trial(disk: Path, chance: random.Random) -> str:
    """Write until the disk is full, and then make room, inside the store if that can be done."""
    folder, ballast, acknowledged = disk / "store", disk / "ballast", []
    fill(ballast, leaving=chance.randrange(40) * 4096)
    fits(lambda: gradstore.open(folder).close())
    ballast.unlink()
    with gradstore.open(folder) as store:
        fill(ballast, leaving=chance.randrange(8 << 20, 20 << 20))
        rows = chance.choice([100, 1000, 3000])
        while fits(lambda: acknowledged.append(put(store, 0, len(acknowledged), rows, ref="run"))):
            pass
    fill(ballast)
    with gradstore.open(folder) as store:
        assert [str(version) for version in store.log("run")] == acknowledged[::-1]
        check_sound(store)
        fits(store.compact)
        stages = {
            "expire": lambda: store.expire("run", keep_last=1),
            "gc": store.gc,
            "the next put": lambda: put(store, 0, 999, ref="run"),
        }
        stuck = next((name for name, stage in stages.items() if not fits(stage)), None)
        check_sound(store)
        ballast.unlink()
        store.expire("run", keep_last=1)
        store.gc()
        assert store.compact().freed_bytes > 0
        put(store, 0, 1000, rows, ref="run")
        check_sound(store)
        check_value(store, store.info("run"))
    assert sorted(os.listdir(folder)) == ["data.mdb", "lock.mdb"]
    shutil.rmtree(folder)
    return f"{stuck} needed room on the disk" if stuck else "resumed after expire and gc alone"


if __name__ == "__main__":
    chance = random.Random(int(sys.argv[3]))
    print(json.dumps(Counter(trial(Path(sys.argv[1]), chance) for _ in range(int(sys.argv[2])))))
