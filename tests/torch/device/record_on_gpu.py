"""Wrote from_h100.car, on an NVIDIA H100: `python -m tests.torch.device.record_on_gpu FILE`."""

import sys
import tempfile

import torch

import gradstore
from gradstore.torch import record
from tests.torch.loops import network, train_built


def make(device):
    model = network().to(device)
    return model, torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.01, device=device), capturable=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, gradstore.open(folder) as store:
        for codec in ("lossless", "fingerprint"):
            torch.manual_seed(0)
            model, optimizer = make("cuda")
            with record(store, codec, model, optimizer, codec=codec, snapshot_every=6):
                train_built(model, optimizer, 6)
        store.export_car(["lossless", "fingerprint"], sys.argv[1])
