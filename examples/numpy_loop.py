"""Record a loop with no framework at all, restore a step, and audit the run against its data."""

import tempfile

import numpy as np

import gradstore
from gradstore.recording import audit, record, restore


def update(state, gradients, settings):
    velocity = 0.9 * state["optimizer"] + gradients["w"]
    return {"weights": {"w": state["weights"]["w"] - settings["rate"] * velocity}, "optimizer": velocity}


def gradients_at(state, step):
    x = np.random.default_rng(step).standard_normal((32, 16))
    return {"w": x.T @ (x @ state["weights"]["w"] - x[:, 0]) / len(x)}


state = {"weights": {"w": np.zeros(16)}, "optimizer": np.zeros(16)}
with tempfile.TemporaryDirectory() as folder, gradstore.open(folder) as store:
    with record(store, "run", state, update) as recorder:
        for step in range(1, 101):
            state = recorder.update(state, gradients_at(state, step), {"rate": 0.02})

    print(f"w[0] at step 10: {restore(store, 'run@10', update).state['weights']['w'][0]:.2f}")
    print(audit(store, "run", update, recompute=gradients_at))
