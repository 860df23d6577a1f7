"""Push, pull and read in place against a real MinIO, and export from a real Kubo; all on loopback."""

import os
import shutil
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path
from statistics import median

import numpy as np

import gradstore
from benchmarks.harness import Bar, load_trace, print_table, timed, trace_names
from gradstore import tensorlogic
from gradstore.blocks.remote.packs import PACK_BYTES
from gradstore.runtime.threads import NETWORK_CALLS
from stress import servers

TRACE = "gpt-f32"
BULK_BYTES = 10**9
ROUNDS = 5
VERSIONS = 10_000
KUBO_VERSIONS = 20_000
TENSORS = 20


def fill(store: gradstore.Store, traces: Path) -> None:
    """Real gradients, scaled anew on each lap so that no block repeats."""
    names = trace_names(traces)
    for number, step in enumerate(cycle(load_trace(traces, TRACE if TRACE in names else names[0]))):
        if (store.path / "data.mdb").stat().st_size >= BULK_BYTES:
            return
        store.put({name: (array * (1 + number / 7)).astype(array.dtype) for name, array in step.items()}, ref="run")


def plain_upload(client, files: list[Path]) -> None:
    with ThreadPoolExecutor(NETWORK_CALLS) as threads:
        list(threads.map(lambda file: client.put(file.name, file.read_bytes(), use_multipart=False), files))


def plain_download(client, names: list[str], folder: Path) -> None:
    def download(name: str) -> None:
        with open(folder / name, "wb") as file:
            file.write(client.get(name).bytes())
            os.fsync(file.fileno())

    folder.mkdir()
    with ThreadPoolExecutor(NETWORK_CALLS) as threads:
        list(threads.map(download, names))


def bulk(minio: servers.Minio, traces: Path, scratch: Path) -> list[Bar]:
    """The plain objects are the store's own CAR, in files as large as packs, and as many move at a time."""
    seconds, files = defaultdict(list), []
    with gradstore.open(scratch / "bulk") as store:
        fill(store, traces)
        megabytes = store.export_car("run", scratch / "bulk.car").moved_bytes / 1e6
        with open(scratch / "bulk.car", "rb") as car:
            while data := car.read(PACK_BYTES):
                files.append(scratch / f"part-{len(files)}")
                files[-1].write_bytes(data)
        (scratch / "bulk.car").unlink()
        for number in range(ROUNDS):
            ours, plain = minio.client(f"ours-{number}"), minio.client(f"plain-{number}")
            with gradstore.open(scratch / "pulled") as copy:
                pushes = [("push", "gradstore", store.push, ours), ("push", "plain", plain_upload, plain, files)]
                names = [file.name for file in files]
                pulls = [("pull", "gradstore", copy.pull, ours)]
                pulls += [("pull", "plain", plain_download, plain, names, scratch / "downloaded")]
                for way, who, *call in pushes[:: (-1) ** number] + pulls[:: (-1) ** number]:
                    os.sync()
                    seconds[way, who].append(timed(*call)[0])
                if not copy.verify("run").ok:
                    raise AssertionError("a pull changed the data")
            for folder in ("pulled", "downloaded"):
                shutil.rmtree(scratch / folder)
            for client in (ours, plain):
                client.delete([each["path"] for each in client.list().collect()])
    rates = {key: megabytes / median(times) for key, times in seconds.items()}
    rows = ([way, f"{rates[way, 'gradstore']:.0f}", f"{rates[way, 'plain']:.0f}"] for way in ("push", "pull"))
    print_table(f"Moving {megabytes:.0f} MB, in MB/s", ("", "gradstore", "plain objects"), rows)
    return [
        Bar(f"{way} of 1 GB / plain objects", rates[way, "gradstore"] / rates[way, "plain"], at_least=0.7)
        for way in ("push", "pull")
    ]


def add_fingerprints(store: gradstore.Store, ref: str, count: int) -> None:
    rng = np.random.default_rng(list(ref.encode()))
    for _ in range(count):
        store.put({f"layer{at}": rng.random(4) for at in range(TENSORS)}, ref=ref, codec="fingerprint")


def requests(store: gradstore.Store, minio: servers.Minio, scratch: Path) -> list[Bar]:
    rows, url = [], f"s3://{servers.BUCKET}/long"
    with servers.Proxy(minio.port) as proxy, gradstore.open(scratch / "long-copy") as copy:
        os.environ.update(servers.s3_environment(proxy.port))

        def count(what: str, *call) -> int:
            proxy.reset()
            took, _ = timed(*call)
            rows.append([what, len(proxy.requests), f"{(proxy.bytes_up + proxy.bytes_down) / 1e3:,.0f}", f"{took:.2f}"])
            return len(proxy.requests)

        first = count(f"push {VERSIONS:,} fingerprint versions", store.push, url, "run")
        count("pull them", copy.pull, url, "run")
        store.set_ref("other", f"run@{VERSIONS * 2 // 3}")
        add_fingerprints(store, "other", VERSIONS // 3)
        store.push(url, "other")
        count("diverge in place", lambda: tensorlogic.diverge(gradstore.open(url, "r"), "run", "other"))
        count("scan in place", lambda: tensorlogic.scan(gradstore.open(url, "r"), "run"))
        further = []
        for _ in range(100):
            add_fingerprints(store, "run", 1)
            further.append(count("push one more step, the worst of 100", store.push, url, "run"))
        rows[-100:] = [max(rows[-100:], key=lambda row: row[1])]
    print_table("Requests", ("", "Requests", "kB, both ways", "Seconds"), rows)
    return [
        Bar(f"Requests to push {VERSIONS:,} fingerprint versions", first, at_most=100),
        Bar("Requests to push one more step", max(further), at_most=10),
    ]


def kubo_export(store: gradstore.Store, scratch: Path) -> list[Bar]:
    """The peak resident size of a daemon that has done nothing else."""
    add_fingerprints(store, "run", KUBO_VERSIONS - store.info("run").height - 1)
    with servers.Kubo(scratch / "kubo") as kubo, gradstore.open(scratch / "from-kubo") as copy:
        pushing, report = timed(store.push, kubo.url, "run")
        kubo.kill()
        kubo.start()
        start = time.perf_counter()
        (scratch / "kubo.car").write_bytes(kubo.run("dag", "export", report.roots[0]))
        exporting = time.perf_counter() - start
        status = Path(f"/proc/{kubo.process.pid}/status").read_text()
        importing, imported = timed(copy.import_car, scratch / "kubo.car")
        if imported.versions != KUBO_VERSIONS or copy.refs["run"] != store.refs["run"]:
            raise AssertionError("Kubo's export is another history")
    row = [f"{each:.1f}" for each in (pushing, exporting, importing)]
    print_table(f"{KUBO_VERSIONS:,} versions and Kubo, in seconds", ("push", "ipfs dag export", "import"), [row])
    peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return [Bar(f"Kubo's peak MB to export {KUBO_VERSIONS:,} versions", peak, at_most=1000)]


def run(traces: Path, scratch: Path) -> list[Bar]:
    if missing := [program for program in ("minio", "ipfs") if not shutil.which(program)]:
        print(f"\nThe section `transfer` is left out: {' and '.join(missing)} must be on the PATH.")
        return []
    with gradstore.open(scratch / "long") as store:
        with servers.Minio(scratch / "minio") as minio:
            bars = bulk(minio, traces, scratch)
            add_fingerprints(store, "run", VERSIONS)
            bars += requests(store, minio, scratch)
        return bars + kubo_export(store, scratch)
