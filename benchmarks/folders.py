"""The checkpoint folders of a real fine-tune, kept as they are, by tar with zstd, by ZipNN and by gradstore.

Also the peak memory of the command on a checkpoint of 4 GB. Needs tar, zstd and GNU time, and downloads a model.
"""

import filecmp
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

import gradstore
from benchmarks.harness import Bar, folder_bytes, print_table, timed
from gradstore import files
from gradstore.runtime.threads import default_threads

MODEL, STEPS, SAVE_STEPS = "sentence-transformers/all-MiniLM-L6-v2", 60, 10
LARGE_TENSORS, LARGE_SHAPE = 60, (4096, 4096)


def fine_tune(out: Path, dtype: str) -> None:
    import torch
    import transformers

    from benchmarks.traces import TEXT, windows

    transformers.set_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL).to(getattr(torch, dtype))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    rows = windows(torch.tensor(tokenizer(TEXT[:200_000], verbose=False).input_ids), 4 * STEPS, 64)
    arguments = transformers.TrainingArguments(
        str(out), max_steps=STEPS, save_steps=SAVE_STEPS, per_device_train_batch_size=4, use_cpu=True, report_to=[]
    )
    examples = [{"input_ids": row.tolist(), "labels": int(row[0] % 2)} for row in rows]
    trainer = transformers.Trainer(model, arguments, train_dataset=examples, processing_class=tokenizer)
    trainer.remove_callback(transformers.ProgressCallback)
    trainer.train()


Restore = Callable[[str, Path], object]
"""Writes the checkpoint of that name to a new folder. Each way below keeps a run, and returns one of these."""


def plain_folders(out: Path, kept: Path) -> Restore:
    shutil.copytree(out, kept, dirs_exist_ok=True)
    return lambda name, back: shutil.copytree(kept / name, back)


def tar_zstd(out: Path, kept: Path) -> Restore:
    """One archive for each checkpoint, at zstd's default level, on all cores."""
    for folder in out.iterdir():
        subprocess.run(["tar", "-I", "zstd -T0", "-cf", kept / folder.name, "-C", folder, "."], check=True)

    def restore(name: str, back: Path) -> None:
        back.mkdir()
        subprocess.run(["tar", "-I", "zstd", "-xf", kept / name, "-C", back], check=True)

    return restore


def zipnn(out: Path, kept: Path, dtype: str) -> Restore:
    """Each file of more than 1 MB whole, as floats of the model's dtype; the others as they are."""
    from zipnn import ZipNN

    def coder() -> ZipNN:
        return ZipNN(input_format="byte", bytearray_dtype=dtype, threads=default_threads())

    def compress(source: str, target: str) -> None:
        data = Path(source).read_bytes()
        if len(data) > 10**6:
            data, target = coder().compress(data), f"{target}.znn"
        Path(target).write_bytes(data)

    def decompress(source: str, target: str) -> None:
        data = Path(source).read_bytes()
        Path(target.removesuffix(".znn")).write_bytes(coder().decompress(data) if source.endswith(".znn") else data)

    shutil.copytree(out, kept, copy_function=compress, dirs_exist_ok=True)
    return lambda name, back: shutil.copytree(kept / name, back, copy_function=decompress)


def store(out: Path, kept: Path) -> Restore:
    with gradstore.open(kept) as opened:
        files.put(opened, out, ref="run")

    def restore(name: str, back: Path) -> None:
        with gradstore.open(kept, "r") as opened:
            files.get(opened, f"run@{name.removeprefix('checkpoint-')}", back)

    return restore


def synced(function: Callable[..., object], *arguments: object) -> object:
    result = function(*arguments)
    os.sync()
    return result


def measure(keep: Callable[[Path, Path], Restore], out: Path, scratch: Path) -> tuple[int, float, float]:
    """The bytes kept, and the seconds to keep all checkpoints and to write each of them again."""
    (kept := scratch / "kept").mkdir()
    os.sync()
    (seconds_in, restore), seconds_out = timed(synced, keep, out, kept), 0.0
    for folder in out.iterdir():
        seconds_out += timed(synced, restore, folder.name, back := scratch / "back")[0]
        if not all(filecmp.cmp(path, back / path.name, shallow=False) for path in folder.iterdir()):
            raise AssertionError("a round trip changed a file")
        shutil.rmtree(back)
    size = folder_bytes(kept)
    shutil.rmtree(kept)
    return size, seconds_in, seconds_out


def compare(dtype: str, scratch: Path) -> list[Bar]:
    fine_tune(out := scratch / "out", dtype)
    ways = {
        "plain folders": plain_folders,
        "tar with zstd": tar_zstd,
        "ZipNN": lambda out, kept: zipnn(out, kept, dtype),
        "gradstore": store,
    }
    rounds = [{name: measure(keep, out, scratch) for name, keep in ways.items()} for _ in range(3)]
    results = {name: np.median([each[name] for each in rounds], axis=0) for name in ways}
    raw, (size, *_), peer = folder_bytes(out), results["gradstore"], results["ZipNN"]
    print_table(
        f"{STEPS // SAVE_STEPS} Trainer checkpoints in {dtype}, {raw / 1e6:,.0f} MB",
        ("Kept by", "Size", "Time in / ZipNN", "Time out / ZipNN"),
        (
            (name, f"{each[0] / raw:.1%}", f"{each[1] / peer[1]:.2f}", f"{each[2] / peer[2]:.2f}")
            for name, each in results.items()
        ),
    )
    shutil.rmtree(out)
    best = min(peer[0], results["tar with zstd"][0])
    return [Bar(f"{dtype} checkpoint folders: size / best peer", size / best, at_most=1)]


def peak_memory(scratch: Path, *words: str) -> int:
    """The command's largest resident size. A child's own count would begin at this process's size."""
    report = scratch / "peak"
    command = ["time", "-f", "%M", "-o", report, sys.executable, "-m", "gradstore", "-s", scratch / "store", *words]
    subprocess.run(command, check=True, capture_output=True)
    return 1024 * int(report.read_text())


def memory(scratch: Path) -> list[Bar]:
    """Two steps, so that the second is coded as a delta. Half of each is safetensors, and half from `torch.save`."""
    rng = np.random.default_rng(0)
    for step in (1, 2):
        (scratch / "out" / f"checkpoint-{step}").mkdir(parents=True)
    for name in ("model.safetensors", "optimizer.pt"):
        tensors = {str(number): rng.standard_normal(LARGE_SHAPE, np.float32) for number in range(LARGE_TENSORS // 2)}
        for step in (1, 2):
            files.save(tensors, scratch / "out" / f"checkpoint-{step}" / name)
            for tensor in tensors.values():
                tensor += 1e-3 * tensor[::-1]
    peaks = {
        "put": peak_memory(scratch, "put", str(scratch / "out"), "-r", "run"),
        "get": peak_memory(scratch, "get", "run", "-o", f"{scratch}/back/"),
    }
    beyond = {verb: (peak - tensor.nbytes) / 1e6 for verb, peak in peaks.items()}
    title = f"Peak memory for checkpoints of {folder_bytes(scratch / 'back') / 1e9:.1f} GB"
    rows = [(verb, f"{peak / 1e6:.0f}", f"{beyond[verb]:.0f}") for verb, peak in peaks.items()]
    print_table(title, ("Verb", "MB", "MB beyond the largest tensor"), rows)
    return [Bar(f"{verb} of a folder: MB beyond the largest tensor", mb, at_most=500) for verb, mb in beyond.items()]


def run(traces: Path, scratch: Path) -> list[Bar]:
    return [*compare("float32", scratch), *compare("bfloat16", scratch), *memory(scratch)]
