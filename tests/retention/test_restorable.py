"""`Store.restorable` lists exactly the steps that a real restore gives back."""

import pytest
import torch

import gradstore
from gradstore.history.version import node_of
from gradstore.retention.restorable import follows_gap
from gradstore.torch import record, weights_at
from tests.torch.loops import network, plain_step


def restored_steps(store):
    steps = []
    for version in store.log("run"):
        try:
            weights_at(store, version)
        except gradstore.NoPayloadError:
            continue
        steps.append(version.step)
    return steps[::-1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, range(9)),
        ({"codec": "tape"}, range(9)),
        ({"names": "*"}, range(9)),
        ({"names": "0.*"}, [0, 3, 6]),
        ({"codec": "fingerprint"}, [0, 3, 6]),
        ({"codec": {"0.weight": "sign"}}, [0, 3, 6]),
        ({"every": 2}, [0, 3, 6]),
        ({"window": 2}, [0, 3, 6]),
    ],
    ids=str,
)
def test_the_listed_steps_are_those_that_restore(tmp_path, options, expected):
    torch.manual_seed(0)
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    with gradstore.open(tmp_path, trust_tapes=True) as store:
        with record(store, "run", model, optimizer, snapshot_every=3, **options):
            for _ in range(8):
                plain_step(model, optimizer)
        steps = store.restorable("run")
        assert steps == restored_steps(store)
        assert [step for step in steps if step < 8] == [step for step in expected if step < 8]
        assert store.restorable("run", start=5) == [step for step in steps if step >= 5]
        store.expire("run", keep_last=1, keep_every=4)
        assert store.restorable("run") == restored_steps(store)


@pytest.mark.filterwarnings("ignore:.* lacks step 10")
def test_a_gap_and_a_partial_history_limit_the_steps(store, tmp_path):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for options in ({}, {"start_step": 10, "rewind": True}):
        with record(store, "run", model, optimizer, **options):
            for _ in range(3):
                plain_step(model, optimizer)
        plain_step(model, optimizer)
    assert store.restorable("run") == restored_steps(store) == [0, 1, 2, 3, 10, 11, 12, 13]
    assert [version.step for version in store.log("run") if follows_gap(node_of(version))] == [10]
    with gradstore.open(tmp_path / "partial") as partial:
        partial.pull(store.path, "run", depth=6)
        assert partial.restorable("run") == restored_steps(partial)
        assert partial.restorable("run")[-4:] == [10, 11, 12, 13]


def test_in_a_history_of_puts_a_step_counts_if_get_returns_it_exactly(store, rng):
    for codec in ("lossless", "lossless", "fingerprint", "sign", "raw"):
        store.put(rng.random(64), ref="run", codec=codec)
    assert (store.restorable("run"), store.restorable("run", start=9)) == ([0, 1, 4], [])
    store.expire("run", keep_last=4)
    assert store.restorable("run") == [1, 4]
