"""Questions about long runs: diverge, scan, table, report and einsum."""

from pathlib import Path

import numpy as np

import gradstore

VERSIONS, TENSORS = 100_000, 20
FLIP_STEP, FLIP_TENSOR = 73_219, "layers.7.weight"
SPIKES = {step: f"layers.{step % TENSORS}.weight" for step in range(1009, VERSIONS, 4001)}


def write_steps(folder: Path, ref: str, steps: range) -> None:
    """Both runs have the spikes, and "bad" a flipped bit too. Their meta differs, so they share no node."""
    with gradstore.open(folder, threads=1) as store:
        for step in steps:
            rng = np.random.default_rng(step)
            value = {f"layers.{n}.weight": row for n, row in enumerate(rng.standard_normal((TENSORS, 64), np.float32))}
            if step in SPIKES:
                value[SPIKES[step]] *= 100
            if (ref, step) == ("bad", FLIP_STEP):
                value[FLIP_TENSOR].view(np.uint32)[5] ^= 1
            meta = {"loss": 1 + 3 / (1 + step / 5000) + 0.1 * rng.random(), "lr": 3e-4, "run": ref}
            store.put(value, ref=ref, meta=meta, codec="lossless" if ref == "good" else "fingerprint")
