"""The demo's first part: tape a small run, and get every gradient back from the tape."""

from dataclasses import dataclass
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import nn

from gradstore.recording.weight_digests import checksums
from gradstore.store import Store
from gradstore.torch.recorder import record


@dataclass(frozen=True, slots=True)
class TapeDemo:
    parameters: int
    raw_bytes: int
    """Of one step's gradients."""
    stored_bytes: int
    """Of one step, with its batch and metadata."""
    exact: bool


def run_tape_demo(steps: int) -> TapeDemo:
    """Train a language model on random bytes, in a temporary store."""
    layers = nn.Embedding(256, 512), nn.TransformerEncoderLayer(512, 8, 4096, batch_first=True), nn.Linear(512, 256)
    model, rng, originals = nn.Sequential(*layers), np.random.default_rng(0), []
    optimizer = torch.optim.AdamW(model.parameters())
    with TemporaryDirectory() as folder, Store(folder, trust_tapes=True) as store:
        with record(store, "run", model, optimizer, codec="tape"):
            for _ in range(steps + 1):
                tokens = torch.from_numpy(rng.integers(256, size=(2, 16)))
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(tokens).mT, tokens.flip(1)).backward()
                originals.append(checksums({name: each.grad for name, each in model.named_parameters()}))
                optimizer.step()
        # The last step also has what resuming needs, and is left out of the size.
        stored = (store.stats(f"run@{steps}").total.stored_bytes - store.stats("run@0").total.stored_bytes) // steps
        exact = [checksums(each) for _, each in store.replay("run", start=1)] == originals
    weights = list(model.parameters())
    return TapeDemo(sum(each.numel() for each in weights), sum(each.nbytes for each in weights), stored, exact)
