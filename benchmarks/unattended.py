"""What `max_bytes` and `push_to` add to a recorded step of the traces' small GPT."""

from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter, process_time

import gradstore
from benchmarks.harness import Bar, print_table
from benchmarks.recording import train

BUDGET = 2 * 10**9
WARM_UP, STRETCH, ROUNDS = 160, 32, 5


def run(traces: Path, scratch: Path) -> list[Bar]:
    """Two recorded models take turns. A stretch ends when its last step is on disk and, with a remote, has arrived.

    The warm-up fills the budget, so that every timed stretch has to free as much as it writes.
    """
    from benchmarks.traces import small_gpt
    from gradstore.torch import record

    remote, runs = scratch / "remote", {}
    for name, options in {
        "lossless": {},
        "with max_bytes and push_to": {"max_bytes": BUDGET, "push_to": remote},
    }.items():
        model, optimizer, loss = small_gpt()
        store = gradstore.open(scratch / name)
        runs[name] = store, record(store, "run", model, optimizer, **options), optimizer, loss
    seconds, processor = ({name: [] for name in runs} for _ in range(2))
    for round_ in range(ROUNDS + 1):
        for name in sorted(runs, reverse=round_ % 2 == 0):
            _, recorder, optimizer, loss = runs[name]
            start, start_of_processor = perf_counter(), process_time()
            train(optimizer, loss, STRETCH) if round_ else train(optimizer, partial(loss, batch=1), WARM_UP)
            recorder.flush()
            if pusher := recorder._writer.pusher:
                assert pusher.wait_for(recorder.step)
            seconds[name] += [(perf_counter() - start) / STRETCH] * bool(round_)
            processor[name] += [(process_time() - start_of_processor) / STRETCH] * bool(round_)
    for store, recorder, *_ in runs.values():
        recorder.close()
        expired = store.stats().expired
        store.close()
    rows = [
        [name, *(" ".join(f"{each * 1e3:.0f}" for each in times[name]) for times in (seconds, processor))]
        for name in runs
    ]
    print_table(f"A step in each round, in ms; {expired} steps were thinned", ["Run", "Elapsed", "Processor"], rows)
    ratios = (budgeted / plain for plain, budgeted in zip(*seconds.values(), strict=True))
    return [Bar("Step time, with max_bytes and push_to / without", median(ratios), at_most=1.05)]
