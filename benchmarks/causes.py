"""What `diverge` and `scan` say of planted bugs, and what it costs to record enough for that."""

from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from unittest import mock

import torch

import gradstore
from benchmarks import planted, traces
from benchmarks.harness import Bar, folder_bytes, print_table, timed
from benchmarks.recording import train
from gradstore import tensorlogic as tl
from gradstore.runs.observations import StepObservations
from gradstore.torch import record, restore
from gradstore.torch.collectors.observations import Observations
from gradstore.torch.observing import calls, observer

STRETCH, ROUNDS = 10, 15
NOISE_STEPS, SEEDS = 20, (2, 3)
LONG_RUN, LONG_FAULT = 100_000, 77_777


def answers(scratch: Path) -> None:
    rows = []
    for number, (name, (build, variant, bug)) in enumerate((planted.BUGS | planted.NANS).items()):
        with gradstore.open(scratch / str(number), trust_tapes=True) as store:
            for ref, own in (("good", None), ("bad", bug)):
                planted.train(store, ref, build, own, variant=variant, modules=True, codec="tape")
            found = tl.scan(store, "bad")[0] if name in planted.NANS else tl.diverge(store, "good", "bad")
            rows.append([name, build.__name__, found])
    (scratch / "ranks").mkdir()
    planted.train_ranks(scratch / "ranks", modules=True)
    with gradstore.open(scratch / "ranks" / "store") as store:
        rows.append(["one rank computes wrongly", "llama", tl.diverge(store, "good", "bad")])
    print_table("Planted bugs", ["bug", "model", "answer"], rows)


def noise(scratch: Path) -> list[Bar]:
    """The seeds are not those with which the thresholds were chosen."""
    models = {
        "Llama": (planted.llama, "model.layers.1.mlp.up_proj.weight"),
        "ViT": (planted.vit, "vit.layernorm.weight"),
        "GPT-2": (lambda: planted.gpt2(dropout=0.0), "transformer.h.1.attn.c_attn.weight"),
    }
    rows, bfloat16 = [], planted.autocast(torch.bfloat16)
    for (name, (build, weight)), seed in ((each, seed) for each in models.items() for seed in SEEDS):
        with gradstore.open(scratch / f"{name}-{seed}") as store:

            def judged(ref, variant, bug=None, build=build, seed=seed, store=store):
                planted.train(store, ref, build, bug, NOISE_STEPS, variant, seed, codec="raw")
                return "noise" in store.refs and ref != "noise" and tl.diverge(store, "float32", ref, noise="noise")

            judged("float32", None), judged("noise", bfloat16)
            alarms = sum(bool(judged(f"honest{at}", each)) for at, each in enumerate(planted.HONEST.values()))
            found = judged("bug", bfloat16, planted.scale_gradient(weight, 1.25))
            is_found = bool(found) and (found.step, found.tensors[0]) == (planted.BUG_STEP, weight)
            ratios = [f"{each:.1f}" for each in list(found.ratios.values())[:2]] if found else ["-", "-"]
            rows.append([name, seed, alarms, is_found, *ratios])
    print_table("With noise=", ["model", "seed", "false alarms", "bug found", "its ratio", "the next tensor's"], rows)
    return [
        Bar("False alarms with noise=", sum(row[2] for row in rows), at_most=0),
        Bar("Gradients scaled by 1.25 that were missed", sum(not row[3] for row in rows), at_most=0),
    ]


def cost_of_modules(scratch: Path) -> Bar:
    """One model trains in stretches that take turns. Each is timed until its last step is on disk."""
    model, optimizer, loss = traces.small_gpt()
    seconds, sizes = {False: [], True: []}, {}
    for round_ in range(ROUNDS + 1):  # the first one compiles
        for is_on, times in seconds.items():
            options = {"inputs": is_on, "modules": is_on, "codec": "fingerprint", "check_bytes": 0}
            path = scratch / f"{is_on}-{round_}"
            with gradstore.open(path) as store, record(store, "run", model, optimizer, **options) as recorder:
                before = folder_bytes(path)
                times.append(timed(train, optimizer, loss, STRETCH)[0] + timed(recorder.flush)[0])
                sizes[is_on] = (folder_bytes(path) - before) / STRETCH
    row = [f"{median(seconds[False]) / STRETCH * 1e3:.0f}", f"{sizes[True] - sizes[False]:,.0f}"]
    print_table("The small GPT with fingerprints", ["a step, ms", "more bytes a step with modules=True"], [row])
    slowdown = median(on / off for on, off in zip(seconds[True][1:], seconds[False][1:], strict=True))
    return Bar("Step time with modules=True / without any observation", slowdown, at_most=1.25)


def cost_of_inputs(folder: Path) -> Bar:
    """The work is timed where it runs, since two runs differ by more than 1% from noise alone."""
    model, optimizer, loss = traces.small_gpt()
    seconds = Counter()

    def timing(function):
        def timed_function(*arguments):
            spent, result = timed(function, *arguments)
            seconds["observing"] += spent
            return result

        return timed_function

    parts = {
        calls: ("_on_module_call", "_on_module_return", "_on_backward", "_on_backward_return"),
        observer: ("_run_hook",),
        Observations: ("enter_update", "before_update", "record_state", "leave_update"),
        StepObservations: ("pack",),
    }
    with ExitStack() as entered:
        for owner, name in ((owner, name) for owner, names in parts.items() for name in names):
            entered.enter_context(mock.patch.object(owner, name, timing(getattr(owner, name))))
        store = entered.enter_context(gradstore.open(folder))
        entered.enter_context(record(store, "run", model, optimizer, codec="fingerprint"))
        train(optimizer, loss, 2)
        seconds.clear()
        total = timed(train, optimizer, loss, 10 * STRETCH)[0]
    return Bar("The default digests, percent of step time", 100 * seconds["observing"] / total, at_most=1)


def record_long_runs(folder: Path) -> None:
    """The run "bad" resumes from a snapshot of "good", and gets another batch at step `LONG_FAULT`."""
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def steps(ref, first, last):
        with record(store, ref, model, optimizer, codec="fingerprint"):
            for step in range(first, last + 1):
                x = torch.arange(4.0) * step + (ref == "bad" and step == LONG_FAULT)
                train(optimizer, lambda x=x: (model(x.sin()) - 1).square().sum(), 1)

    with gradstore.open(folder) as store:
        steps("good", 1, LONG_RUN)
        store.set_ref("bad", f"good@{(start := LONG_FAULT // 1000 * 1000)}")
        restore(store, "bad", model, optimizer)
        steps("bad", start + 1, start + 2000)


def time_to_answer(folder: Path) -> Bar:
    def answer():
        with gradstore.open(folder, "r") as store:
            found = tl.diverge(store, "good", "bad")
        assert (found.step, found.source) == (LONG_FAULT, "data")

    milliseconds = 1e3 * median(timed(answer)[0] for _ in range(21))
    return Bar(f"diverge with the source, in {LONG_RUN:,} recorded steps, ms", milliseconds, at_most=50)


def run(traces: Path, scratch: Path) -> list[Bar]:
    answers(scratch)
    record_long_runs(scratch / "long")
    costs = cost_of_inputs(scratch / "inputs"), cost_of_modules(scratch / "modules"), time_to_answer(scratch / "long")
    return [*noise(scratch), *costs]
