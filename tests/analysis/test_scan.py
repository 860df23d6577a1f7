import numpy as np
import pytest

import gradstore
from gradstore import tensorlogic as tl
from gradstore.analysis import signals


def write(store, steps, change, codec="fingerprint"):
    rng = np.random.default_rng(0)
    for step in range(steps):
        value = {name: rng.standard_normal(32) for name in "abc"}
        change(step, value)
        store.put(value, ref="run", codec=codec)


def seen(store, **options):
    return [(each.step, each.tensor, each.kind, each.last_step) for each in tl.scan(store, "run", **options)]


@pytest.mark.parametrize("codec", ["lossless", "topk:k=2"])
def test_each_fault_is_reported_once_at_its_onset_without_a_payload(store, reads, codec):
    def change(step, value):
        value["a"] *= {20: 50, 24: 15, 25: 15}.get(step, 1)
        value["b"] = value["b"] * (step < 40) if step != 30 else np.array([np.nan, np.inf] * 16)
        value["c"] = np.arange(32.0) / 16 if step >= 50 else value["c"]
        value["buffer"], value["unused"] = np.ones(3), np.zeros(3)

    write(store, 70, change, codec)
    reads.clear()
    assert seen(store) == [
        (20, "a", "spike", 20),
        (24, "a", "spike", 25),
        (30, "b", "nonfinite", 30),
        (40, "b", "vanished", 69),
        (51, "c", "frozen", 69),
    ]
    assert all(link.is_node for link in reads)
    assert str(tl.scan(store, "run")[2]) == "step 30: 'b': 32 non-finite values"
    assert seen(store, names="a", spike_factor=30) == [(20, "a", "spike", 20)]


@pytest.mark.parametrize(
    ("fade", "step"),
    [
        (lambda value, age: value.pop("b"), 40),
        (lambda value, age: value.update(b=value["b"] * 1e-7), 40),
        (lambda value, age: value.update(b=value["b"] * 0.87**age), 106),
        (lambda value, age: value.update({name: 0 * each for name, each in value.items()}), 40),
    ],
    ids=["missing", "sudden", "slow", "all at once"],
)
def test_a_tensor_vanishes_in_many_ways(store, fade, step):
    write(store, 130, lambda step, value: step >= 40 and fade(value, step - 40))
    [found] = [each for each in tl.scan(store, "run") if each.tensor == "b"]
    assert (found.kind, found.last_step) == ("vanished", 129)
    assert found.step == pytest.approx(step, abs=2 * (step > 40))


def test_idle_experts_and_convergence_are_not_faults(store):
    rng = np.random.default_rng(1)

    def change(step, value):
        value.update({name: each * 0.9**step for name, each in value.items()})
        value["b"] *= rng.random() < 0.3
        if rng.random() < 0.6:
            del value["c"]

    write(store, 300, change)
    assert seen(store) == []


def test_an_explosion_is_seen_before_it_overflows(store):
    write(
        store, 100, lambda step, value: value.update(a=value["a"] * (2.0 ** max(step - 80, 0) if step < 95 else np.inf))
    )
    spike, overflow = tl.scan(store, "run")
    assert (spike.kind, 83 <= spike.step <= 85, overflow.kind, overflow.step) == ("spike", True, "nonfinite", 95)


def test_the_shortcuts_of_the_spike_detector_miss_nothing(rng):
    norms = np.exp(rng.normal(size=3000) * 0.2 + (rng.random(3000) < 0.03) * rng.uniform(1, 4, 3000))
    expected = np.full(3000, np.nan)
    for index in range(signals.MIN_WINDOW, 3000):
        window = np.log(norms[max(index - signals.WINDOW, 0) : index])
        rise, spread = np.log(norms[index]) - np.median(window), 1.4826 * np.median(abs(window - np.median(window)))
        expected[index] = np.exp(np.median(window)) if rise > max(np.log(8), 5 * spread) else np.nan
    assert np.isfinite(expected).sum() > 30
    np.testing.assert_allclose(signals.spikes(norms, 8, np.ones(3000, bool)), expected)


@pytest.mark.parametrize("value", [None, {}, np.ones(0), {"x": np.array([1e308] * 9)}], ids=repr)
def test_a_degenerate_run_has_no_findings(store, value):
    for _ in range(8):
        store.put(value, ref="run")
        assert seen(store) == []


def test_wrong_options_are_named(store):
    store.put({"weight": np.ones(2)}, ref="run")
    with pytest.raises(gradstore.InvalidInputError, match="spike_factor"):
        tl.scan(store, "run", spike_factor=1)
    with pytest.raises(gradstore.NotFoundError, match="did you mean 'weight'"):
        tl.scan(store, "run", names="wieght")
