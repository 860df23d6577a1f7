"""What goes into the page."""

import numpy as np
import pytest

from gradstore import tensorlogic as tl
from gradstore.analysis.arguments import span_of
from gradstore.report import figures, graph
from gradstore.report.runs import read_run
from tests.helpers import gradient, trajectory

AXIS = figures.StepAxis(0, 300_000, None)


def test_no_spike_or_dip_of_a_long_line_is_lost(rng):
    values, steps = rng.uniform(1, 2, 100_000), np.arange(100_000) * 3
    odd = np.arange(1, 100_000, 997)
    values[odd] = np.where(odd % 2, 50 + odd, 0.01)
    values[5000] = np.nan
    [line] = figures.lines([figures.Line("run", "blue", steps, values)], AXIS)["data"]
    assert len(line["x"]) <= 2002
    assert dict(zip(line["x"], line["y"], strict=True)).items() >= set(zip(steps[odd], values[odd], strict=True))


@pytest.mark.parametrize(("tensors", "length"), [(20, 100_000), (900, 1500)])
def test_no_spike_is_lost_in_the_heat_map_even_beside_a_zero(rng, tensors, length):
    norms = rng.uniform(1, 2, (tensors, length)) * rng.lognormal(0, 5, (tensors, 1))
    spikes = {step: step % tensors for step in range(7, length, length // 50)}
    for step, row in spikes.items():
        norms[row, step : step + 2] *= [30, 0]
    [heat] = figures.heat_map([f"t{n}" for n in range(tensors)], np.arange(length), norms, [], AXIS)["data"]
    levels, steps = np.array(heat["z"]), np.array(heat["customdata"])
    assert levels.shape == (min(tensors, 300), 400)
    assert sorted(steps[levels > 1]) == sorted(spikes)


def test_bytes_by_tensor_match_stats(store, rng):
    frozen = gradient(rng)
    for step, moving in enumerate(trajectory(rng, 40, (16, 32))):
        value = {"moving": moving, "frozen": frozen, "by turns": frozen * (step % 2), f"new{step // 30}": moving}
        store.put(value, ref="run", codec={"new*": "sign"}, attachments={"extra": {"a": frozen, "b": moving}})
    sizes, usages = read_run(span_of(store, "run"), None).sizes, store.stats("run").tensors
    for name in ("moving", "frozen", "by turns", "new0", "new1"):
        assert sizes[None, name] == (usages[name].raw_bytes, usages[name].stored_bytes)
    assert sizes["extra", ""].stored == usages["extra:a"].stored_bytes + usages["extra:b"].stored_bytes


def test_text_and_loss_scales_are_not_plotted_as_losses(store):
    texts = dict.fromkeys(["loss_fn", "loss_mode", "loss_name"], "mean")
    store.put(np.zeros(1), ref="run", meta=texts | {"LossScale": 1024.0, "train_loss": 0.5})
    assert list(read_run(span_of(store, "run"), None).losses()) == ["train_loss"]


def test_the_graph_keeps_the_newest_merges_and_counts_the_rest(store):
    store.put(np.zeros(1), ref="run")
    store.put(1, ref="stranger")
    for _ in range(10):
        store.set_ref("run", tl.aggregate(store, [store.put(np.full(1, n), parent="run") for n in (1.0, 2.0, 3.0)]))
    run = read_run(span_of(store, "run"), None)
    merges = [(store._database, run.series.links[at]) for at in reversed(run.series.merges)]
    found = graph.graph_around([("run", run.span.head)], merges)
    assert (len(found.lanes), len(found.merges), found.left_out) == (16, 15, 5)
    assert (found.merges[0], found.lanes[1].fork[1].step) == (((1, 19), (0, 20)), 18)
    assert found.labels == {(0, 20): ["run"]}
