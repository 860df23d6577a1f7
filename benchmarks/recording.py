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
    times = [*slowdowns(scratch), cost_of_checks(scratch / "checked")]
    return times + [
        Bar(
            f"Bytes a restorable step / torch.save, {name}",
            share_of_checkpoints(scratch / name, name == "autocast"),
            at_most=most,
        )
        for name, most in (("float32", 0.30), ("autocast", 0.125))
    ]
