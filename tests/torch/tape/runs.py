"""Record one loop twice, as "run" with a tape and as "kept" without."""

import torch

from gradstore.torch import audit, record
from tests.torch.loops import assert_equal_bits, network, plain_step


def adam():
    return (model := network()), torch.optim.Adam(model.parameters())


def record_both(store, make=adam, step=plain_step, steps=7, **options):
    """Returns a letter for each step of "run": T if it is taped, and a dot if not."""
    for ref, own in (("run", {"codec": "tape"} | options), ("kept", {"names": options.get("names")})):
        torch.manual_seed(0)
        model, optimizer = make()
        with record(store, ref, model, optimizer, **{"snapshot_every": 5} | own):
            for _ in range(steps):
                step(model, optimizer)
    return letters(store)


def letters(store, ref="run"):
    return "".join("T" if each.taped else "." for each in store.log(ref) if each.parents)[::-1]


def assert_same_run(store, **checks):
    assert store.info("run").history_digest == store.info("kept").history_digest
    for (_, ours), (_, theirs) in zip(store.replay("run"), store.replay("kept"), strict=True):
        assert_equal_bits(ours, theirs)
    assert audit(store, "run", **checks).exact
    assert audit(store, "run", **checks).ok
