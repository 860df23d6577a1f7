"""What `record` adds to a step of the traces' small GPT, and what a restorable step takes on disk."""

import io
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from time import perf_counter
from unittest import mock

import gradstore
from benchmarks.harness import Bar, folder_bytes, print_table, timed
from gradstore.recording.collectors import OptimizerState, SelfCheck

STEPS, CHECKED_STEPS = 200, 1000
STRETCH, ROUNDS = 20, 15
EXPERTS, CHOSEN, EXPERT_WIDTH = 2500, 25, 16


def train(optimizer, loss, steps: int) -> None:
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def slowdowns(scratch: Path) -> list[Bar]:
    """One model trains in stretches that take turns. Each is timed until its last step is on disk.

    The self-check is off, since each stretch would repeat the six checks with which a run begins.
    """
    from benchmarks.traces import small_gpt
    from gradstore.torch import record

    model, optimizer, loss = small_gpt()
    seconds = {codec: [] for codec in ("unrecorded", "fingerprint", "lossless")}
    with gradstore.open(scratch / "timed") as store:
        for round_ in range(ROUNDS + 1):  # the first one compiles
            for codec, times in seconds.items():
                options = {"codec": codec, "check_bytes": 0}
                recorder = codec != "unrecorded" and record(store, f"{codec}-{round_}", model, optimizer, **options)
                start = perf_counter()
                train(optimizer, loss, STRETCH)
                if recorder:
                    recorder.close()
                times += [(perf_counter() - start) / STRETCH] * bool(round_)
    print_table("A training step, in ms", list(seconds), [[f"{median(times) * 1e3:.0f}" for times in seconds.values()]])
    return [
        Bar(
            f"Step time, {codec} / unrecorded",
            median(a / b for a, b in zip(seconds[codec], seconds["unrecorded"], strict=True)),
            at_most=most,
        )
        for codec, most in (("fingerprint", 1.08), ("lossless", 1.2))
    ]


def cost_of_checks(folder: Path) -> Bar:
    """The checks are timed where they run, since two whole runs differ by more than 1% from noise alone."""
    from benchmarks.traces import small_gpt
    from gradstore.torch import record

    model, optimizer, loss = small_gpt()
    seconds = Counter()

    def timing(method):
        def timed_method(collector, *arguments):
            seconds[type(collector)] += timed(method, collector, *arguments)[0]

        return timed_method

    with ExitStack() as entered:
        for kind in (SelfCheck, OptimizerState):
            for name in ("before_update", "record_state"):
                entered.enter_context(mock.patch.object(kind, name, timing(getattr(kind, name))))
        store = entered.enter_context(gradstore.open(folder))
        entered.enter_context(record(store, "run", model, optimizer))
        total = timed(train, optimizer, loss, CHECKED_STEPS)[0]
    replays, digests = (100 * seconds[kind] / total for kind in (SelfCheck, OptimizerState))
    columns = ["the self-check's replays", "digests of the optimizer's state"]
    print_table(f"Percent of a lossless run of {CHECKED_STEPS} steps", columns, [[f"{replays:.2f}", f"{digests:.2f}"]])
    return Bar(f"The self-check, percent of a run of {CHECKED_STEPS} steps", replays, at_most=1)


def experts():
    """5,000 tensors, of which 50 get a gradient in a step. All have trained before, so all have AdamW's state."""
    import torch

    class Experts(torch.nn.ModuleList):
        def forward(self, batch, chosen):
            return sum(self[each](batch).square().mean() for each in chosen.tolist())

    torch.manual_seed(0)
    model = Experts(torch.nn.Linear(EXPERT_WIDTH, EXPERT_WIDTH) for _ in range(EXPERTS))
    optimizer = torch.optim.AdamW(model.parameters())

    def loss(count: int = CHOSEN):
        return model(torch.randn(32, EXPERT_WIDTH), torch.randperm(EXPERTS)[:count])

    train(optimizer, lambda: loss(EXPERTS), 1)
    return model, optimizer, loss


def cost_of_idle_tensors(folder: Path) -> list[Bar]:
    """Each recorded stretch is part of one lossless run, whose first snapshot and checks are not counted."""
    from gradstore.torch import record

    (_, *unrecorded), (model, *recorded) = experts(), experts()
    with gradstore.open(folder) as store, record(store, "run", model, recorded[0]) as recorder:
        train(*recorded, 2 * STRETCH)
        recorder.flush()
        before = folder_bytes(folder)
        pairs = [
            (timed(train, *unrecorded, STRETCH)[0], timed(train, *recorded, STRETCH)[0] + timed(recorder.flush)[0])
            for _ in range(ROUNDS)
        ]
        stored = (folder_bytes(folder) - before) / ROUNDS / STRETCH
    raw = sum(each.grad.nbytes for each in model.parameters() if each.grad is not None)
    row = [f"{median(times) / STRETCH * 1e3:.1f}" for times in zip(*pairs, strict=True)]
    print_table("A step that trains 50 of 5,000 tensors, in ms", ["unrecorded", "lossless"], [row])
    return [
        Bar("50 of 5,000 tensors: step time / unrecorded", median(b / a for a, b in pairs), at_most=12),
        Bar("50 of 5,000 tensors: bytes on disk / raw gradients", stored / raw, at_most=3),
    ]


def share_of_checkpoints(folder: Path, autocast: bool) -> float:
    import torch

    from benchmarks.traces import small_gpt
    from gradstore.torch import record, restore

    torch.manual_seed(0)
    model, optimizer, loss = small_gpt(autocast)
    with gradstore.open(folder) as store:
        with record(store, "run", model, optimizer):
            train(optimizer, loss, STEPS)
        checkpoint = io.BytesIO()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint)
        restore(store, "run", model, optimizer)  # raises unless all 200 steps replay exactly
    return folder_bytes(folder) / STEPS / checkpoint.tell()


def run(traces: Path, scratch: Path) -> list[Bar]:
    times = [*slowdowns(scratch), cost_of_checks(scratch / "checked"), *cost_of_idle_tensors(scratch / "experts")]
    return times + [
        Bar(
            f"Bytes a restorable step / torch.save, {name}",
            share_of_checkpoints(scratch / name, name == "autocast"),
            at_most=most,
        )
        for name, most in (("float32", 0.30), ("autocast", 0.125))
    ]
