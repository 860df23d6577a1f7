"""What scan finds in healthy runs of real models, which should be nothing; and whether it still sees a spike there."""

from pathlib import Path

import numpy as np

import gradstore
from benchmarks.harness import Bar, print_table
from gradstore import tensorlogic as tl

SEED = 2
SPIKE = 100


def set_ups() -> dict:
    """By name: a function that gives a model, its optimizer and a loss function; and the number of steps."""
    import torch
    from sklearn.datasets import load_digits
    from torch import nn
    from transformers import GPT2Config, GPT2LMHeadModel

    from benchmarks import traces

    x, y = (torch.tensor(each) for each in load_digits(return_X_y=True))
    text = torch.tensor(list(traces.TEXT.encode()))

    def classifier(optimizer, rate, batch, autocast=False):
        model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))

        def loss():
            rows = torch.randint(len(x), (batch,))
            with torch.autocast("cpu", torch.float16, enabled=autocast):
                return nn.functional.cross_entropy(model(x[rows].float() / 16), y[rows])

        return model, optimizer(model.parameters(), lr=rate), loss

    def gpt():
        shape = {"n_positions": 48, "n_embd": 48, "n_layer": 2, "n_head": 2}
        model = GPT2LMHeadModel(GPT2Config(vocab_size=256, bos_token_id=0, eos_token_id=0, **shape))
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
        return model, optimizer, lambda: model(ids := traces.windows(text, 8, 48), labels=ids).loss

    return {
        "MLP on digits, Adam, batch 32": (lambda: classifier(torch.optim.Adam, 1e-3, 32), 4000),
        "MLP on digits, SGD, batch 1": (lambda: classifier(torch.optim.SGD, 1e-2, 1), 2000),
        "MLP on digits, float16 with a GradScaler": (lambda: classifier(torch.optim.Adam, 1e-3, 32, True), 2000),
        "CNN on digits, momentum": (lambda: traces.digits(full_batch=False), 300),
        "Byte-level GPT of two layers, AdamW": (gpt, 800),
        "MiniLM, fine-tuned": (traces.minilm, 40),
    }


def train(store: gradstore.Store, ref: str, set_up, steps: int, is_scaled: bool) -> None:
    """Healthy for `steps` steps; one more has its loss multiplied."""
    import torch

    from gradstore.torch import record

    torch.manual_seed(SEED)
    model, optimizer, loss_of = set_up()
    scaler = torch.amp.GradScaler("cpu", growth_interval=100, enabled=is_scaled)
    with record(store, ref, model.train(), optimizer, scaler=scaler, codec="fingerprint", backward=True) as recorder:
        for step in range(steps + 1):
            optimizer.zero_grad()
            scaler.scale((loss := loss_of()) * (SPIKE if step == steps else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            recorder.log(loss=loss)


def run(traces: Path, scratch: Path) -> list[Bar]:
    rows, false_findings = [], 0
    with gradstore.open(scratch / "healthy") as store:
        for number, (name, (set_up, steps)) in enumerate(set_ups().items()):
            train(store, ref := f"run{number}", set_up, steps, "GradScaler" in name)
            findings, columns = tl.scan(store, f"{ref}~1"), tl.table(store, f"{ref}~1", start=1)
            false_findings += len(findings)
            losses = " to ".join(f"{np.mean(part):.2g}" for part in (columns["loss"][:10], columns["loss"][-10:]))
            skipped = sum(map(bool, columns.get("skipped", [])))
            is_seen = any(each.step > steps for each in tl.scan(store, ref))
            rows.append((name, steps, losses, skipped, len(findings), "yes" if is_seen else "no"))
    header = ("Run", "Steps", "Loss", "Skipped", "Findings", f"Sees a loss times {SPIKE}")
    print_table("Healthy runs", header, rows)
    return [Bar("Findings in healthy runs", false_findings, at_most=0)]
