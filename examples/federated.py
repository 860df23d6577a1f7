"""Federated rounds in which one of five clients is hostile: the mean follows it, and the median does not."""

import tempfile

import numpy as np

import gradstore
from gradstore import tensorlogic as tl

rng = np.random.default_rng(0)
truth = rng.standard_normal(16)
data = [(x := rng.standard_normal((rows, 16)), x @ truth) for rows in (200, 120, 80, 300, 100)]


def train(client, w):
    x, y = data[client]
    for _ in range(5):
        w = w - 0.1 * x.T @ (x @ w - y) / len(x)
    return w + 5 if client == 4 else w


with tempfile.TemporaryDirectory() as folder, gradstore.open(folder) as store:
    for method, options in {"mean": {"weights": [len(x) for x, _ in data]}, "median": {}}.items():
        store.put({"w": np.zeros(16)}, ref=method)
        for _ in range(20):
            w = store.get(method)["w"]
            replies = [
                store.put({"w": train(client, w)}, parent=method, meta={"client": client}) for client in range(5)
            ]
            store.set_ref(method, tl.aggregate(store, replies, method, **options))
        print(f"round 20, {method}: error {abs(store.get(method)['w'] - truth).max():.2f}")

    result = store.info("mean")
    print(f"{len(result.parents)} parents; {result.meta['aggregate']}")
    try:
        tl.aggregate(store, [*replies, store.put({"w": np.full(16, np.nan)}, ref="broken")])
    except gradstore.InvalidInputError as error:
        print("refused:", error)
