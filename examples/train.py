"""A training script that knows nothing of gradstore. The README records it with `gradstore run`."""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--bug", action="store_true", help="switch to an approximate GELU at step 42")
has_bug = parser.parse_known_args()[0].bug

torch.manual_seed(0)
model = nn.Sequential()
model.up, model.act, model.down = nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)
optimizer = torch.optim.AdamW(model.parameters())

for step in range(1, 101):
    if has_bug and step == 42:
        model.act.approximate = "tanh"
    batch = torch.randn(16, 256)
    loss = nn.functional.mse_loss(model(batch), batch.sin())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss:.3f}")
