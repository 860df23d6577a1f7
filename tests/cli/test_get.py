import numpy as np
import torch

import gradstore
from gradstore import files
from gradstore.torch import record
from tests.helpers import assert_same


def test_inputs_writes_the_batch_of_a_taped_step(run):
    model, data, labels = torch.nn.Linear(4, 3), torch.randn(3, 5, 4), torch.randint(3, (3, 5))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with gradstore.open(".gradstore") as store:
        store.put({"w": np.ones(2)}, ref="plain")
        with record(store, "run", model, optimizer, codec="tape"):
            for x, target in zip(data, labels, strict=True):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(x), target).backward()
                optimizer.step()
    assert run("get run@3 --inputs -o batch.npz") == (0, "", "")
    assert_same(files.load("batch.npz"), {"0": data[2].numpy(), "target": labels[2].numpy()})
    assert run("get run@2 --inputs -n target -o target.npy").status == 0
    assert_same(np.load("target.npy"), labels[1].numpy())
    mistakes = {"run -n label": "matches 'label'", "run -a tape": "cannot be combined", "plain": "not written by"}
    for words, cause in mistakes.items():
        status, _, err = run(f"get --inputs -o wrong.npz {words}")
        assert (status, cause in err) == (2, True)
