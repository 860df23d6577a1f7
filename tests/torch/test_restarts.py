"""`resume=True` continues a run from whichever checkpoint the program has loaded."""

from copy import deepcopy

import pytest
import torch
from torch import nn, optim

import gradstore
from gradstore.torch import audit, record, record_all, weights_at
from tests.helpers import hiding_the_heap
from tests.torch.loops import assert_equal_bits


def job(states, first, last):
    """Train on from the checkpoint of step `first`, and keep one of every step. The first update has a rate of 0."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 1))
    optimizer = optim.AdamW(model.parameters())
    if first:
        model.load_state_dict(states[first][0])
        optimizer.load_state_dict(deepcopy(states[first][1]))
    for step in range(first + 1, last + 1):
        optimizer.param_groups[0]["lr"] = (step - 1) / 1000
        optimizer.zero_grad()
        model(torch.randn(8, 64)).square().mean().backward()  # so other batches than before the restart
        optimizer.step()
        states[step] = deepcopy((model.state_dict(), optimizer.state_dict()))


def recorded_job(store, states, first, last, **options):
    """Returns the notices."""
    with hiding_the_heap(), record_all(store, "job", notify=(lines := []).append, **options):
        job(states, first, last)
    return lines


@pytest.mark.parametrize("codec", ["lossless", "tape"])
@pytest.mark.parametrize("checkpoint", [0, 4, 6])
def test_a_restart_continues_the_run_from_its_checkpoint(tmp_path, codec, checkpoint):
    states, options = {}, {"resume": True, "codec": codec, "push_to": tmp_path / "remote"}
    recorded_job(tmp_path / "store", states, 0, 6, **options)
    *warned, line = recorded_job(tmp_path / "store", states, checkpoint, 9, **options)
    assert ["steps up to 6 are abandoned" in each for each in warned] == [True] * (checkpoint == 0)
    assert line.endswith(f"from step {checkpoint}" if checkpoint else "store")
    with gradstore.open(tmp_path / "remote", "r", trust_tapes=True) as remote:
        assert (list(remote.refs), remote.restorable("job")) == (["job"], list(range(10)))
        for step in range(1, 10):
            assert_equal_bits(weights_at(remote, f"job@{step}"), states[step][0])
        assert audit(remote, "job").ok


def test_a_restart_that_missed_its_checkpoint_is_undone_by_one_that_finds_it(store, tmp_path):
    states, options = {}, {"resume": True, "push_to": tmp_path / "remote", "max_bytes": 3_000_000}
    recorded_job(store, states, 0, 100, **options)
    assert 10 not in store.restorable("job")
    store.put({"no step of the run": torch.ones(2)}, parent="job@99")
    recorded_job(store, {}, 0, 3, **options)
    [line] = recorded_job(store, states, 99, 102, **options)
    assert line.endswith("from step 99")
    with gradstore.open(tmp_path / "remote", "r") as remote:
        assert remote.restorable("job") == list(range(103))
        for step in (10, 102):
            assert_equal_bits(weights_at(remote, f"job@{step}"), states[step][0])


def test_a_checkpoint_that_was_never_recorded_continues_the_run_after_a_gap(store):
    recorded_job(store, states := {}, 0, 3)
    job(states, 3, 7)
    warning, _ = recorded_job(store, states, 7, 9, resume=True)
    assert "no step of 'job' has these weights" in warning
    assert "the buffers of the next forward pass" in warning
    assert store.restorable("job") == [0, 1, 2, 3, 7, 8, 9]
    assert_equal_bits(weights_at(store, "job@9"), states[9][0])


def test_on_another_machine_a_restart_is_a_new_run_that_goes_on_counting(tmp_path):
    states, options = {}, {"resume": True, "push_to": tmp_path / "remote"}
    for folder, first, last in (("one", 0, 3), ("two", 2, 5), ("two", 4, 6)):
        recorded_job(tmp_path / folder, states, first, last, **options)
    with gradstore.open(tmp_path / "remote", "r") as remote:
        assert {ref: remote.restorable(ref) for ref in remote.refs} == {"job": [0, 1, 2, 3], "job-2": [2, 3, 4, 5, 6]}


def test_restarts_share_one_budget(store):
    states, budget = {}, 3_000_000
    recorded_job(store, states, 0, 100, max_bytes=budget)
    [refusal] = recorded_job(store, {**states}, 90, 91, max_bytes=budget)
    assert "too small" in refusal
    assert "To continue 'job' instead, pass --resume" in refusal
    assert len(recorded_job(store, states, 90, 140, max_bytes=budget, resume=True)) == 1
    assert store.stats().disk_bytes <= 1.1 * budget
    assert_equal_bits(weights_at(store, "job@140"), states[140][0])


def test_record_finds_the_step_too(store):
    recorded_job(store, states := {}, 0, 5)
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 1))
    optimizer = optim.AdamW(model.parameters())
    model.load_state_dict(states[3][0])
    optimizer.load_state_dict(states[3][1])
    with record(store, "job", model, optimizer, resume=True) as recorder:
        assert recorder.step == store.info("job").step == 3
