"""The test accuracy of a small network that is trained on what each codec makes of its gradients."""

from pathlib import Path
from statistics import mean

import gradstore
from benchmarks.harness import Bar, print_table

CODECS = (
    *("lossless", "cast:dtype=bfloat16", "cast:dtype=float8", "quantize:bits=8", "quantize:bits=2", "quantize:bits=1"),
    *("qsgd:levels=16", "sign", "ternary", "natural", "codebook:bins=4", "topk:ratio=0.01", "threshold:value=0.02"),
    *("randomk:ratio=0.01", "powersgd:rank=1", "sketch:ratio=0.1", "bounded:abs=0.01", "adaptive:error=0.5"),
)
FEEDBACKS = (None, "ef21", "residual")
STEPS, SEEDS = 500, 3


def train(codec: str, feedback: str | None, seed: int) -> tuple[float, float]:
    """The accuracy on digits that were held out, and the share of the raw bytes that was sent."""
    import torch
    from sklearn.datasets import load_digits
    from torch import nn

    torch.manual_seed(seed)
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x, (held_out, seen) = x.float() / 16, torch.randperm(len(x)).tensor_split([450])
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
    optimizer, compressor = torch.optim.SGD(model.parameters(), lr=0.3), gradstore.Compressor(codec, feedback)
    for rows in seen[torch.randint(len(seen), (STEPS, 64))]:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        compressed = compressor.compress([parameter.grad for parameter in model.parameters()])
        for parameter, gradient in zip(
            model.parameters(), compressor.decompress(compressed, framework="torch"), strict=True
        ):
            parameter.grad = gradient
        optimizer.step()
    return (model(x[held_out]).argmax(dim=1) == y[held_out]).float().mean().item(), 1 / compressor.stats.ratio


def run(traces: Path, scratch: Path) -> list[Bar]:
    import torch

    def row(codec: str) -> list[str]:
        runs = [[train(codec, feedback, seed) for seed in range(SEEDS)] for feedback in FEEDBACKS]
        accuracies = (f"{mean(accuracy for accuracy, _ in seeds):.1%}" for seeds in runs)
        return [f"`{codec}`", f"{mean(share for _, share in runs[0]):.1%}", *accuracies]

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # more only slow so small a network down
    print_table("Test accuracy", ("Codec", "Size", "No feedback", "ef21", "residual"), map(row, CODECS))
    torch.set_num_threads(threads)
    return []
